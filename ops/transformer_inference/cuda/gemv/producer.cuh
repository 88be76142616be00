// A GEMV block's first warps, which keep its ring of weights, scales and inputs full.
#pragma once

#include "common/async_copy.cuh"
#include "cuda/gemv/block.cuh"

namespace opsmith::inference::gemv {

// In bytes, from where the problem's matrices would have a stage to where it lies.
struct Displacement {
  int64_t weights = 0;
  int64_t scales = 0;
};

// What a kernel may change of its producers' work. Each is called by whole warps.
struct Hooks {
  // Before the first copy, when all else is worked out.
  __device__ __forceinline__ void start() {}
  // While the first copies are on their way.
  __device__ __forceinline__ void after_start() {}
  __device__ __forceinline__ Displacement displacement(int /*stage*/) const { return {}; }
  // Once the last weights have arrived.
  __device__ __forceinline__ void prefetch() const {}
  // Of the outputs. Only the producers finish a single token, so the calls above may work it out.
  __device__ __forceinline__ float scale() const { return 1; }
};

// A thread's share of a CopyPattern, for one stage after another.
class Copier {
 public:
  // `from` is the first line's start in stage 0, and `to` its place in slot 0. `member` counts the team's threads.
  __device__ __forceinline__ Copier(const CopyPattern& pattern, const char* from, uint32_t to, int lines,
                                    int line_bytes, int first_stage, int member)
      : pattern_(pattern) {
    const int line = member >> pattern.line_shift;
    const int byte = (member - (line << pattern.line_shift)) * pattern.piece_bytes;
    from_ = from + first_stage * pattern.stage_step + line * pattern.pitch + byte;
    to_ = to + line * pattern.shared_pitch + byte;
    const int to_go = pattern.passes_run_along ? line_bytes - byte : lines - line;
    passes_ = line < lines && byte < line_bytes ? ((to_go - 1) >> pattern.pass_shift) + 1 : 0;
    left_ = pattern.extent - first_stage * pattern.stage_extent - (pattern.across ? line : byte);
  }

  __device__ __forceinline__ void advance(int stages) {
    from_ += stages * pattern_.stage_step;
    left_ -= stages * pattern_.stage_extent;
  }

#if __CUDA_ARCH__ >= 800
  // `offset` is that of the slot. Several copies at a time have their own registers, which each holds for a while.
  template <int Bytes>
  __device__ __forceinline__ void copy_next(int offset, int64_t displacement = 0) {
    constexpr int kTogether = 4;
    const char* from = from_ + displacement;
    uint32_t to = to_ + offset;
#pragma unroll 1
    for (int passes = passes_, left = left_; passes > 0; passes -= kTogether) {
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        start_copy<Bytes>(index < passes, to, from, left);
        from += pattern_.pass_step;
        to += pattern_.shared_pass_step;
        left -= pattern_.pass_extent;
      }
    }
    advance(1);
  }
#else
  template <class Piece, int Count>
  __device__ __forceinline__ void load(Piece (&pieces)[Count], int64_t displacement = 0) const {
    const char* from = from_ + displacement;
#pragma unroll
    for (int pass = 0; pass < Count; ++pass, from += pattern_.pass_step) {
      const bool valid = pass < passes_ && pass * pattern_.pass_extent < left_;
      if constexpr (sizeof(Piece) == 16) {
        pieces[pass] = reinterpret_bits<Piece>(load_quad_if(valid, reinterpret_cast<const float*>(from)));
      } else {
        pieces[pass] = valid ? __ldg(reinterpret_cast<const Piece*>(from)) : 0;
      }
    }
  }

  template <class Piece, int Count>
  __device__ __forceinline__ void store(const Piece (&pieces)[Count], int offset) const {
#pragma unroll
    for (int pass = 0; pass < Count; ++pass) {
      if (pass < passes_)
        *static_cast<Piece*>(__cvta_shared_to_generic(to_ + offset + pass * pattern_.shared_pass_step)) = pieces[pass];
    }
  }
#endif

 private:
#if __CUDA_ARCH__ >= 800
  // Zeros unless something is `left`.
  template <int Bytes>
  __device__ __forceinline__ static void start_copy(bool wanted, uint32_t to, const char* from, int left) {
#define OPSMITH_COPY(CACHE)                                                                                \
  asm volatile(                                                                                            \
      "{ .reg .pred wanted, past; setp.ne.u32 wanted, %0, 0; setp.le.s32 past, %3, 0;"                     \
      "@wanted cp.async." CACHE ".shared.global.L2::128B [%1], [%2], %4, past; }" ::"r"(uint32_t{wanted}), \
      "r"(to), "l"(from), "r"(left), "n"(Bytes)                                                            \
      : "memory")
    if constexpr (Bytes == 16) {
      OPSMITH_COPY("cg");
    } else {
      OPSMITH_COPY("ca");
    }
#undef OPSMITH_COPY
  }
#endif

  const CopyPattern& pattern_;
  const char* from_;
  uint32_t to_;
  int passes_;
  int left_;  // of the extent, from the thread's first piece on
};

// Each half of a gated block's team has one of the two matrices.
struct WeightCopiers {
  Copier weights;
  Copier scales;

  __device__ __forceinline__ static WeightCopiers of(const Problem& problem, const Block& block, int member) {
    const Tiling& tiling = problem.tiling;
    const int team = tiling.team_threads >> problem.epilogue.gated;
    const int half = member >= team;
    member &= team - 1;
    const Part part = block.matrix(problem, half);
    const CopyPattern& pattern = problem.weight_copies;
    const CopyPattern& scales = problem.scale_copies;
    const bool across = pattern.across;
    const int element = problem.weight_type == Type::kFloat32 ? 4 : 2;
    const uint32_t to = block.ring + half * block.half_rows * (across ? element : tiling.weight_pitch);
    return {Copier(pattern, part.weights + block.first_row * (across ? element : pattern.pitch), to,
                   across ? tiling.stage_columns : block.outputs, across ? block.outputs * element : tiling.line_bytes,
                   block.first_stage, member),
            Copier(scales, part.scales + block.first_row * scales.pitch, to + tiling.line_bytes, block.outputs,
                   scales.stage_extent, block.first_stage, member)};
  }
};

__device__ __forceinline__ Copier input_copier(const Problem& problem, const Block& block, int member) {
  return {problem.input_copies,
          problem.lines + block.first_token * problem.prologue.parts * problem.input_copies.pitch,
          block.inputs,
          block.tokens * problem.prologue.parts,
          problem.tiling.stage_input_bytes,
          block.first_stage,
          member};
}

// `from_end` numbers the blocks that share the work, and `offset` leads to an expert's weights.
__device__ __forceinline__ void prefetch_upcoming(const Problem& problem, int from_end, int64_t offset = 0) {
  const Upcoming& next = problem.upcoming;
  if (from_end >= next.blocks) return;
  const int half = from_end >= next.half_blocks;
  const char* weights =
      next.weights[half] + offset + (threadIdx.x & ((1 << next.row_shift) - 1)) * Upcoming::kPieceBytes;
  const int first = (from_end - half * next.half_blocks) * next.block_rows;
  const int end = min(first + next.block_rows, next.rows);
#pragma unroll 2
  for (int row = first + (threadIdx.x >> next.row_shift); row < end;
       row += problem.tiling.producer_threads >> next.row_shift)
    prefetch_to_l2(weights + row * next.pitch);
}

__device__ __forceinline__ void prefetch_biases(const Problem& problem, const Block& block) {
  const int half = threadIdx.x % 2 * problem.epilogue.gated;
  const Floats bias = block.matrix(problem, half).bias;
  const int output = threadIdx.x / 2 * 8;
  if (bias && output < block.outputs) prefetch_to_l2((bias + block.first_row + output).data);
}

// The consumers need only one another there, but racecheck needs every warp (split_barrier.cuh).
template <bool Converts>
__device__ __forceinline__ void sync_before_converting(const Tiling& tiling, int stage) {
  if (Converts && stage >= tiling.input_stages && stage % tiling.input_stages == 0) sync_ring();
}

#if __CUDA_ARCH__ >= 800

// Waits for all but this thread's last `pending` groups of copies.
template <int Most = kMaxSlots - 1>
__device__ __forceinline__ void wait_for_all_but(int pending) {
  if (Most == 0 || pending >= Most) return wait_for_groups<Most>();
  if constexpr (Most > 0) wait_for_all_but<Most - 1>(pending);
}

// The first stages' weights are on their way before the inputs are waited for. The rest of the ring fills two stages at
// a time, since whatever is asked for after a whole ring's weights waits for them all.
template <bool Converts, class OwnHooks>
__device__ __forceinline__ void produce(const Problem& problem, const Block& block, OwnHooks& hooks) {
  const Tiling& tiling = problem.tiling;
  WeightCopiers copiers = WeightCopiers::of(problem, block, threadIdx.x);
  const auto copy_weights = [&](int stage, int slot) {
    const Displacement by = hooks.displacement(stage);
    copiers.weights.copy_next<16>(slot * tiling.slot_bytes, by.weights);
    if (problem.scale_copies.piece_bytes == 16) copiers.scales.copy_next<16>(slot * tiling.slot_bytes, by.scales);
    if (problem.scale_copies.piece_bytes == 4) copiers.scales.copy_next<4>(slot * tiling.slot_bytes, by.scales);
  };
  int started = min(tiling.early_stages, block.stages);
  hooks.start();
#pragma unroll 1
  for (int slot = 0; slot < started; ++slot) {
    copy_weights(slot, slot);
    commit_copies();
  }
  hooks.after_start();
  prefetch_biases(problem, block);
  Copier inputs = input_copier(problem, block, threadIdx.x);
  wait_for_earlier_kernels();
  let_next_kernel_start();
#pragma unroll 1
  for (int slot = 0; !Converts && slot < started; ++slot) {
    inputs.copy_next<16>(slot * tiling.stage_input_bytes);
    commit_copies();
  }

  int slot = started < tiling.slots ? started : 0;
#pragma unroll 1
  for (int stage = 0; stage < block.stages; ++stage) {
    sync_before_converting<Converts>(tiling, stage);
    wait_for_all_but(started - stage - 1);
    sync_ring();
#pragma unroll 1
    for (const int end = min(started + 2, min(stage + tiling.slots, block.stages)); started < end; ++started) {
      copy_weights(started, slot);
      if constexpr (!Converts) inputs.copy_next<16>(slot * tiling.stage_input_bytes);
      commit_copies();
      slot = slot + 1 < tiling.slots ? slot + 1 : 0;
    }
  }
}

#else

// Each team has every other stage, and one of the two slots.
template <bool Converts, class OwnHooks>
__device__ __forceinline__ void produce(const Problem& problem, const Block& block, OwnHooks& hooks) {
  const Tiling& tiling = problem.tiling;
  const int team = threadIdx.x >= tiling.team_threads;
  const int member = threadIdx.x & (tiling.team_threads - 1);
  WeightCopiers copiers = WeightCopiers::of(problem, block, member);
  Copier inputs = input_copier(problem, block, member);
  const bool coded = problem.coding != Coding::kFloats;
  const auto advance = [&](int stages) {
    copiers.weights.advance(stages);
    copiers.scales.advance(stages);
    inputs.advance(stages);
  };
  advance(team);
  prefetch_biases(problem, block);
  hooks.start();
  hooks.after_start();
  int passed = 0;  // stages
  const auto pass_until = [&](int end) {
#pragma unroll 1
    for (; passed < end; ++passed) {
      sync_before_converting<Converts>(tiling, passed);
      sync_ring();
    }
  };
#pragma unroll 1
  for (int stage = team; stage < block.stages; stage += 2, ++passed) {
    uint4 staged_weights[staged_weight_pieces(Converts)];
    uint32_t staged_scales[kStagedPieces];
    uint4 staged_inputs[kStagedPieces];
    const Displacement by = hooks.displacement(stage);
    copiers.weights.load(staged_weights, by.weights);
    if (coded) copiers.scales.load(staged_scales, by.scales);
    if constexpr (!Converts) inputs.load(staged_inputs);
    advance(2);
    pass_until(stage);
    sync_before_converting<Converts>(tiling, stage);
    copiers.weights.store(staged_weights, team * tiling.slot_bytes);
    if (coded) copiers.scales.store(staged_scales, team * tiling.slot_bytes);
    if constexpr (!Converts) inputs.store(staged_inputs, team * tiling.stage_input_bytes);
    sync_ring();
  }
  pass_until(block.stages);
}

#endif

}  // namespace opsmith::inference::gemv
