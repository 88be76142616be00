// The epilogue of each product. Warps of their own add up the others' parts and publish the outputs, so they can make
// ready while the others multiply.
#pragma once

#include "cuda/sm90/inputs.cuh"

namespace opsmith::inference::sm90 {

// Phases alternate between two barriers, as they do with the scratch.
__device__ __forceinline__ void hand_over_sums(int phase) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 + phase % 2), "n"(kThreads + kFinishingThreads) : "memory");
}

__device__ __forceinline__ void wait_for_sums(int phase) {
  asm volatile("bar.sync %0, %1;" ::"r"(2 + phase % 2), "n"(kThreads + kFinishingThreads) : "memory");
}

// A thread finishes the same rows of the residual stream in every phase, so it reads back only what it wrote.
__device__ __forceinline__ void finish_rows(const Program& program, int layer, int phase, int thread,
                                            const Scratch& scratch) {
  const PhaseShape& shape = program.shapes[phase];
  const int outputs = shape.own_outputs();
  const Norm norm = program.norm(layer, phase);
  const bool scales = norm.weight && !norm.centres();
  const Activation activation = phase == kUp ? program.activation : Activation::kIdentity;
  const auto bias_of = [&](int row) {
    const auto [part, index] = shape.own_row(row);
    const Floats bias{program.layers[layer].biases[first_matrix(phase) + part], program.small_type};
    return bias ? bias.get(index) : 0.0F;
  };
#pragma unroll 1
  for (int first = 0; first < outputs; first += kFinishingThreads) {
    const int row = first + thread;
    const bool owns = row < outputs;
    const int output = shape.first_output() + row;
    const float bias = owns ? bias_of(row) : 0.0F;
    const float second_bias = owns && shape.gated ? bias_of(outputs + row) : 0.0F;
    const float residual = owns && !has_norm(phase) ? program.at(program.shapes[phase - 1].input, layer)[output] : 0.0F;
    float* out = program.at(shape.output, layer) + output;
    if (first == 0) wait_for_sums(phase);
    if (!owns) break;

    const float scale = scales ? norm.scale(sum_of_warps(scratch.squares)) : 1.0F;
    float value = activate(activation, sum_of_warps(scratch.sums + row * kWarps) * scale + bias);
    if (shape.gated) value *= sum_of_warps(scratch.sums + (outputs + row) * kWarps) * scale + second_bias;
    publish(out, value + residual);
  }
  __syncwarp();
}

}  // namespace opsmith::inference::sm90
