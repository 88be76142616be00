// The GEMV: projections of a few tokens, whose time is that of reading the weights once.
#pragma once

#include <optional>

#include "common/launch.cuh"
#include "cuda/gemv/tiling.hpp"
#include "jobs.hpp"

namespace opsmith::inference::gemv {

// Up to here, an input's two parts fit the MMA's one tile, so rounding it would save nothing.
inline constexpr int64_t kMaxUnroundedTokens = kTileLines / 2;

// Where the 16-bit inputs come from.
enum class Source { kBlocks, kPrologueKernel, kJob };

struct Plan {
  const Projection* job = nullptr;
  bool uses_fallback = true;
  Source source = Source::kBlocks;
  Type operand = Type::kFloat16;
  int input_parts = 2;
  Shape shape{};
  Tiling tiling{};
};

// Whether the matrix's inputs may be given as this 16-bit type.
bool takes_inputs(const Launcher& launcher, const Linear& linear, Type type);

// Whether the sizes and addresses allow 16-byte copies. If not, a slow kernel runs, for any number of tokens.
bool is_fast_for(const Projection& job);

// The most that one launch takes, given a workspace. Without, it takes kMaxUnroundedTokens.
int64_t max_tokens(const Launcher& launcher, const Linear& linear, bool may_round_inputs);

Plan plan(const Launcher& launcher, const Projection& job, bool has_room, Type model_type);

// In floats, for any GPU.
int64_t workspace(const Matrices& matrices, int64_t tokens);

// `before` and `after` are the GEMVs around this one, which have the same `room`.
void launch(Launcher launcher, const Plan& plan, float* room, const std::optional<Plan>& before,
            const std::optional<Plan>& after);

}  // namespace opsmith::inference::gemv
