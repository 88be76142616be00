// A block on each multiprocessor owns some rows of every matrix, and some tasks of attention. Its warps are
// specialised:
//
//   1 to 3 producers   weights -> a ring in shared memory                     fetch.cuh, ring.cuh
//   8 consumers        ring -> registers                                      weights.cuh
//                      await the input, norm it, split it into 16-bit parts   exchange.cuh, inputs.cuh, operands.cuh
//                      GEMV on tensor cores                                   product.cuh, multiply.cuh
//                      attention                                              attention.cuh
//   3 to 1 epilogues   sum, bias, activation, residual; publish the outputs   epilogue.cuh
#include "cuda/resident/kernel.cuh"

#include "cuda/resident/epilogue.cuh"
#include "cuda/resident/fetch.cuh"
#include "cuda/resident/product.cuh"

namespace opsmith::inference::resident {
namespace {

// By the whole block, before a barrier.
__device__ __forceinline__ void set_up_products(const Program& program) {
  const PhaseShape& shape = program.shapes[kDown];
  for (int index = threadIdx.x; index < program.tokens * shape.own_outputs(); index += kBlockThreads) {
    const int token = index / shape.own_outputs();
    const int output = index % shape.own_outputs();
    own_residuals()[token * shape.block_outputs + output] =
        program.stream[token * shape.outputs + shape.first_output() + output];
  }
  for (int byte = program.sums + 16 * threadIdx.x; byte < program.room; byte += 16 * kBlockThreads)
    *shared_at<uint4>(byte) = {};
}

__global__ void __launch_bounds__(kBlockThreads, 1) run_layers(const __grid_constant__ Program program) {
  Ring::initialize(program);
  set_up_attention(program);
  set_up_products(program);
  __syncthreads();
  const Thread thread;
  const int producer = kWarps + kOtherWarps - 1 - thread.warp;
  if (producer < program.producers) return Producer(program, producer, thread.lane).run();
  if (thread.warp >= kWarps) return Epilogue(program, thread.warp - kWarps, thread.lane).run();

  Ring ring(program, 0);
  const LaneOffsets offsets(program, thread);
#pragma unroll 1
  for (unsigned product = 0; product < program.layer_count * kPhases; ++product) {
    const int layer = product / kPhases;
    const int phase = product % kPhases;
    run_product(program, thread, offsets, layer, phase, ring);
#pragma unroll 1
    for (int task = 0; phase == kQkv && program.task_number(task) < program.tasks; ++task)
      run_attention(program, layer, task);
  }
}

}  // namespace

bool launch(const Launcher& launcher, const Program& program) {
  const auto bytes = static_cast<unsigned>(program.ring + program.ring_bytes);
  return launcher.together(run_layers, {static_cast<unsigned>(launcher.gpu.multiprocessors), kBlockThreads, bytes},
                           program);
}

}  // namespace opsmith::inference::resident
