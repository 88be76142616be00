#include "cuda/persistent/trace.cuh"
#include "cuda/persistent/kernel.cuh"

#include "cuda/persistent/attention.cuh"
#include "cuda/persistent/product.cuh"
#include "cuda/tune.hpp"

namespace opsmith::inference::persistent {
namespace {

// Shared memory holds the stages, two each of a Scratch's moments and sums, and then the inputs or attention's room.
OPSMITH_INLINE int turn_bytes(const Program& program) {
  return static_cast<int>(kWarps * (sizeof(float2) + program.sum_rows * sizeof(float)));
}

int64_t bytes_after_stages(const Program& program) {
  int slices = kWarps;
  for (const PhaseShape& shape : program.shapes) slices = std::max(slices, shape.slices);
  const int attention = attention_floats(program.plan, static_cast<int>(program.heads.size));
  return 2 * turn_bytes(program) + static_cast<int64_t>(std::max(slices * sizeof(InputSlice), attention * sizeof(float)));
}

__global__ void __launch_bounds__(kThreads + kWarpSize, 1) run_layers([[maybe_unused]] const __grid_constant__ Program program) {
#if __CUDA_ARCH__ == 900 || !defined(__CUDA_ARCH__)
  extern __shared__ Stage stages[];
  RingCursor ring(stages, program.stages);
  if (threadIdx.x == 0) ring.initialize(program.coding != Coding::kFloats);
  __syncthreads();
  if (threadIdx.x >= kThreads) return fetch_all(program, ring);

  char* turns = reinterpret_cast<char*>(stages + program.stages);
  char* room = turns + 2 * turn_bytes(program);
  for (int layer = 0; layer < program.layer_count; ++layer) {
#pragma unroll 1
    for (int phase = 0; phase < kPhases; ++phase) {
      auto* moments = reinterpret_cast<float2(*)[kWarps]>(turns + phase % 2 * turn_bytes(program));
      const Scratch scratch{reinterpret_cast<InputSlice*>(room), moments, reinterpret_cast<float (*)[kWarps]>(moments + 1)};
      TRACE_PHASE(layer * 5 + phase + (phase > 0)); TRACE(0);
      run_product(program, layer, phase, scratch, ring);
      TRACE(5);
      if (phase == kQkv) { TRACE_PHASE(layer * 5 + 1); TRACE(0); run_attention(program, layer, reinterpret_cast<float*>(room)); TRACE(5); }
    }
  }
#endif
}

}  // namespace

int stages_within(const Program& program, int64_t shared_bytes) {
  const auto stages = static_cast<int>((shared_bytes - 256 - bytes_after_stages(program)) / int64_t{sizeof(Stage)});
  return stages < kHeldStages ? 0 : std::min(stages, tune("STAGES", 99));
}

bool launch(const Launcher& launcher, const Program& program) {
  const auto bytes = static_cast<unsigned>(program.stages * sizeof(Stage) + bytes_after_stages(program));
  const bool ok = launcher.together(run_layers, {static_cast<unsigned>(launcher.multiprocessors), kThreads + kWarpSize, bytes}, program);
  TRACE_DUMP(program);
  return ok;
}

}  // namespace opsmith::inference::persistent
