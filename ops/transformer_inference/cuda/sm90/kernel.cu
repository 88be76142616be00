// A block on each multiprocessor owns a band of rows of every matrix, and some blocks a split of attention too. Its
// warps are specialised:
//
//   1 producer       weights -> a ring in shared memory, by TMA              fetch.cuh, ring.cuh
//   8 consumers      await the input, GEMV on tensor cores; attention        inputs.cuh, multiply.cuh, attention.cuh
//   3 for epilogues  sum, bias, activation, residual; publish the outputs    finish.cuh, exchange.cuh
#include "cuda/sm90/kernel.cuh"

#include "cuda/sm90/attention.cuh"
#include "cuda/sm90/fetch.cuh"
#include "cuda/sm90/finish.cuh"
#include "cuda/sm90/multiply.cuh"

namespace opsmith::inference::sm90 {
namespace {

// Shared memory holds the AttentionParts, the stages, two copies of a Scratch's floats, and then its inputs or
// attention's room.
constexpr int kPartsBytes = ceil_div<int>(sizeof(AttentionParts), 128) * 128;

OPSMITH_INLINE int scratch_floats(const Program& program) {
  return (5 + program.sum_rows + kHeldStages * kBandRows) * kWarps;
}

int64_t bytes_beside_stages(const Program& program) {
  constexpr int kGroup = kReceivedSlices * kWarps;
  static_assert(kGroup >= stage_slices(4));
  int slices = 0;
  for (const PhaseShape& shape : program.shapes) slices = std::max(slices, ceil_div(shape.slices, kGroup) * kGroup);
  const int attention = attention_floats(program.plan, static_cast<int>(program.heads.size));
  return static_cast<int64_t>(kPartsBytes + 2 * scratch_floats(program) * sizeof(float) +
                              std::max(slices * sizeof(TokenSlice), attention * sizeof(float)));
}

// Loads in flight hold up the values that blocks wait for, so there are as few as keep up with the products.
int stages_in_flight(const Program& program) {
  constexpr int kMaxStagesOfSmallLayer = 14;
  int layer_stages = 0;
  for (const PhaseShape& shape : program.shapes)
    layer_stages += shape.bands_of(shape.block_outputs) * shape.band_stages;
  if (layer_stages <= kMaxStagesOfSmallLayer) return 1;
  return program.coding == Coding::kFloats ? 3 : 2;
}

#if __CUDA_ARCH__ == 900 || !defined(__CUDA_ARCH__)

struct SharedMemory {
  AttentionParts* parts;
  char* stages;

  __device__ __forceinline__ SharedMemory() {
    extern __shared__ __align__(128) char bytes[];
    parts = reinterpret_cast<AttentionParts*>(bytes);
    stages = bytes + kPartsBytes;
  }

  __device__ __forceinline__ float* scratch_copy(const Program& own, int index) const {
    return reinterpret_cast<float*>(stages + own.stages * own.stage_bytes) + index * scratch_floats(own);
  }
  __device__ __forceinline__ float* room(const Program& own) const { return scratch_copy(own, 2); }
  __device__ __forceinline__ Scratch scratch(const Program& own, int phase) const {
    float* floats = scratch_copy(own, phase % 2);
    return {reinterpret_cast<TokenSlice*>(room(own)), reinterpret_cast<WarpMoments*>(floats), floats + 4 * kWarps,
            floats + 5 * kWarps};
  }
};

// Runs the products from one layer's attention to the next.
template <class Stored>
__device__ __forceinline__ void multiply_up_to(const Program& program, int next_layer, RingCursor& ring) {
  const Thread thread;
  const unsigned end = min(next_layer * kPhases + 1, program.layer_count * kPhases);
#pragma unroll 1
  for (unsigned index = max(0, next_layer * kPhases - 3); index < end; ++index) {
    const int layer = index / kPhases;
    const int phase = index % kPhases;
    const PhaseShape& shape = program.shapes[phase];
    if (shape.own_outputs() == 0) continue;
    multiply_rows<Stored>(thread, shape, program.norm(layer, phase), program.at(shape.input, layer),
                          SharedMemory().scratch(program, phase), ring);
    hand_over_sums(phase);
  }
}

__global__ void __launch_bounds__(kBlockThreads, 1) run_layers(const __grid_constant__ Program program) {
  const Thread thread;
  const SharedMemory shared;
  RingCursor ring(shared.stages, program);
  if (threadIdx.x == 0) {
    shared.parts->initialize();
    ring.initialize();
  }
  __syncthreads();
  if (thread.warp == kBlockThreads / kWarpSize - 1) return fetch_all(program, *shared.parts, ring);
  if (thread.warp >= kWarps) {
#pragma unroll 1
    for (unsigned index = 0; index < program.layer_count * kPhases; ++index)
      finish_rows(program, index / kPhases, index % kPhases, threadIdx.x - kThreads,
                  shared.scratch(program, index % kPhases));
    return;
  }
  if (blockIdx.x < program.attending_blocks) shared.parts->fill(program, thread, shared.room(program));
  for (int layer = 0; layer <= program.layer_count; ++layer) {
    with_storage(program.coding, program.weight_type,
                 [&](auto stored) { multiply_up_to<decltype(stored)>(program, layer, ring); });
    if (layer < program.layer_count && blockIdx.x < program.attending_blocks)
      run_attention(*SharedMemory().parts, layer);
  }
}

#else

__global__ void run_layers(const __grid_constant__ Program /*program*/) {}

#endif

}  // namespace

bool lay_out_ring(Program& program, int64_t shared_bytes) {
  int scale_bytes = 0;
  for (const PhaseShape& shape : program.shapes)
    scale_bytes = std::max(scale_bytes, program.band_scale_bytes(shape.slices));
  program.stage_bytes =
      static_cast<int>(sizeof(Stage) + ceil_div<size_t>(scale_bytes, alignof(Stage)) * alignof(Stage));
  program.stages = static_cast<int>((shared_bytes - bytes_beside_stages(program)) / program.stage_bytes);
  program.in_flight = stages_in_flight(program);
  return program.stages >= kHeldStages;
}

bool launch(const Launcher& launcher, const Program& program) {
  const auto bytes = static_cast<unsigned>(program.stages * program.stage_bytes + bytes_beside_stages(program));
  return launcher.together(run_layers, {static_cast<unsigned>(launcher.gpu.multiprocessors), kBlockThreads, bytes},
                           program);
}

}  // namespace opsmith::inference::sm90
