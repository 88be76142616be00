// What each back end provides. Jobs are never empty.
#pragma once

#include <memory>
#include <span>

#include "opsmith/op.hpp"
#include "stack.hpp"

namespace opsmith::inference {

// Which code ran a step. `step` returns these numbers.
enum class StepPath : uint8_t { kCpu = 0, kGeneral = 1, kPersistent = 2 };

// Runs one stack's steps, and holds whatever the back end keeps between them. Safe from several threads, so long as
// steps that may run at the same time have different workspaces.
class Stepper {
 public:
  Stepper() = default;
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  virtual ~Stepper() = default;

  virtual StepPath run(const Context& context, const Stack& stack, const Step& step) = 0;
};

std::unique_ptr<Stepper> make_stepper();

// The GPU generation whose code runs, such as 86; 0 on the CPU.
int architecture_of(const Context& context);

// The floats that a step needs from WorkspaceLayout::backend on, if `rows` of its tokens go through the head. It grows
// with both.
int64_t backend_workspace(const Stack& stack, int64_t tokens, int64_t rows);

// Rejects a step whose tokens, rows or tables are out of range, if they lie where the host can read them.
void check_indices(const Stack& stack, const Step& step, int64_t pages, int64_t previous_tokens);

// The workspace is optional. With it, a GPU takes many tokens at full speed too.
int64_t backend_workspace(const Matrices& matrices, int64_t tokens);
void run(const Context& context, const Projection& job, float* workspace);

// The workspaces of experts' jobs are aligned to 16 bytes, and need no clearing. Their sizes serve any smaller job too.
int64_t routing_workspace(int64_t tokens, int32_t experts, int32_t top_k);
void run(const Context& context, const Routing& job, float* workspace);
int64_t backend_workspace(const ExpertMatrices& matrices, int64_t x_rows, int64_t slots);
void run(const Context& context, const GroupedProjection& job, float* workspace);
void run(const Context& context, const WeightedSum& job);

// Writes the table behind ExpertStrides::weight_offsets, or rejects offsets that the kernels cannot take. On return,
// every stream sees it.
void store_offsets(const Context& context, std::span<const int64_t> offsets, int64_t* table);

void run(const Context& context, const Normalization& job);
void run(const Context& context, const Sampling& job);

}  // namespace opsmith::inference
