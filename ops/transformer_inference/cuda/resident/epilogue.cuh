// The epilogue of each product: out = activation(sum + bias), times the gated matrix's or plus the residual. Warps of
// their own add up the consumers' sums and publish the outputs. So they make ready while the consumers multiply, and
// the consumers take the next weights while they finish.
#pragma once

#include "cuda/resident/attention.cuh"

namespace opsmith::inference::resident {

// The block's rows of the residual stream: [tokens][block_outputs].
__device__ __forceinline__ float* own_residuals() { return shared_at<float>(kControlBytes); }

// A thread finishes four neighbouring outputs at a time, always for the same token.
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Program& program, int warp, int lane)
      : program_(program),
        warp_(warp),
        lane_(lane),
        token_(lane & ((1 << program.token_shift) - 1)),
        first_output_(4 * ((warp * kWarpSize + lane) >> program.token_shift)) {}

  __device__ __forceinline__ void run() const {
#pragma unroll 1
    for (unsigned product = 0; product < program_.layer_count * kPhases; ++product) {
      const int layer = product / kPhases;
      const int phase = product % kPhases;
      const PhaseShape& shape = program_.shapes[phase];
      // There is time for this during attention.
      if (phase == kOutput && warp_ == 0 && layer + 1 < program_.layer_count) prefetch(layer + 1);
#pragma unroll 1
      for (int band = 0; band < shape.own_bands(); band += shape.pass_bands)
        run_pass(layer, phase, band << shape.band_shift,
                 min(shape.own_bands(), band + shape.pass_bands) << shape.band_shift);
    }
  }

 private:
  // All that can be known of four outputs before their sums are.
  struct Outputs {
    bool exist;
    uint32_t sums;
    uint32_t residuals;
    float* published;
    float* kept;  // the layer's output, or null
    Quad added[2];
  };

  // For the block's outputs from `begin` to `end`.
  __device__ __forceinline__ void run_pass(int layer, int phase, int begin, int end) const {
    const PhaseShape& shape = program_.shapes[phase];
    const int step = 4 * ((program_.barrier.threads - kThreads) >> program_.token_shift);
    program_.barrier.arrive();
    float scale = shape.scale;
#pragma unroll 1
    for (int first = begin; first < end; first += step) {
      const Outputs outputs = prepare(layer, phase, begin, first + first_output_, end);
      if (first == begin) {
#pragma unroll 1
        for (int piece = shape.chunk_pieces; piece < shape.pieces; piece += shape.chunk_pieces) {
          program_.barrier.wait();
          program_.barrier.arrive();
        }
        program_.barrier.wait();  // the last inputs
        if (has_norm(phase) && !shape.centres) scale = rms_scale(shape);
        program_.barrier.arrive();
        program_.barrier.wait();  // the sums
      }
      if (outputs.exist) finish(outputs, layer, phase, scale);
      __syncwarp();
    }
  }

  __device__ __forceinline__ Outputs prepare(int layer, int phase, int begin, int output, int end) const {
    const PhaseShape& shape = program_.shapes[phase];
    const unsigned row = output - begin + ((output - begin) & -program_.band_rows) * shape.gated;
    const int index = token_ * shape.outputs + shape.first_output() + output;
    Outputs own{output < end && token_ < program_.tokens,
                shared_address(shared_at<char>(program_.sums)) +
                    (row / kStageRows * program_.tokens + token_) * kSumsBytes + row % kStageRows * 4,
                shared_address(own_residuals() + token_ * shape.block_outputs + output),
                shape.output + index,
                phase == kDown ? program_.input_of(layer + 1) + index : nullptr,
                {}};
    if (shape.has_biases && own.exist) {
      const auto [part, first_row] = shape.row_of(output);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const Floats bias =
            which <= shape.gated ? program_.vector(layer, first_matrix(phase) + part + which) : Floats{};
        if (bias) own.added[which] = load_quad<true>(bias, first_row, 4);
      }
    }
    // Or the compiler would move the arithmetic to after the barriers.
    asm volatile("" : "+r"(own.sums), "+r"(own.residuals), "+l"(own.published), "+l"(own.kept));
    return own;
  }

  // From each consumer's sum of squares. Four lanes take a warp's.
  __device__ __forceinline__ float rms_scale(const PhaseShape& shape) const {
    const float* squares = control().squares + 8 * lane_;
    float sum = reduce_lanes(load_quad<true>(squares, 4).sum() + load_quad<true>(squares + 4, 4).sum(), Sum{}, 1, 4);
#pragma unroll
    for (int shift = 0; shift < 3; ++shift) {
      const float other = __shfl_xor_sync(kAllLanes, sum, 4 << shift);
      sum += shift >= program_.token_shift ? other : 0.0F;
    }
    return shape.norm_scale(__shfl_sync(kAllLanes, sum, 4 * token_));
  }

  // scale · Σ the warps' sums + added.
  __device__ __forceinline__ static Quad collect(uint32_t sums, float scale, const Quad& added) {
    const auto pair = [&](int first) {
      const float4 a = item_at<float4>(sums + first * kStageRows * 4);
      const float4 b = item_at<float4>(sums + (first + 1) * kStageRows * 4);
      return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    };
    const float4 a = pair(0);
    const float4 b = pair(2);
    const float4 c = pair(4);
    const float4 d = pair(6);
    return {((a.x + b.x) + (c.x + d.x)) * scale + added.at[0], ((a.y + b.y) + (c.y + d.y)) * scale + added.at[1],
            ((a.z + b.z) + (c.z + d.z)) * scale + added.at[2], ((a.w + b.w) + (c.w + d.w)) * scale + added.at[3]};
  }

  __device__ __forceinline__ static void clear(uint32_t sums) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) item_at<uint4>(sums + warp * kStageRows * 4) = {};
  }

  __device__ __forceinline__ void activate_all(Quad& values) const {
    const Logistic gate = program_.logistic;
    if (gate.linear != 0) {
#pragma unroll
      for (float& x : values.at) x = quick::divide(x, 1.0F + quick::exp(-(gate.linear + gate.cubic * x * x) * x));
    } else {
#pragma unroll
      for (float& x : values.at) x = activate(program_.activation, x);
    }
  }

  __device__ __forceinline__ void finish(const Outputs& own, int layer, int phase, float scale) const {
    const uint32_t gated_sums = own.sums + program_.band_rows / kStageRows * program_.tokens * kSumsBytes;
    const bool is_gated = program_.shapes[phase].gated != 0;
    Quad values;
    if (phase == kUp) {
      values = collect(own.sums, scale, own.added[0]);
      const Quad factors = collect(is_gated ? gated_sums : own.sums, scale, own.added[1]);
      activate_all(values);
      if (is_gated) values.multiply(factors);
    } else {
      Quad added = own.added[0];
      if (phase != kQkv) {
        const Quad residuals = load_quad<true>(&item_at<float>(own.residuals), 4);
#pragma unroll
        for (int index = 0; index < 4; ++index) added.at[index] = added.at[index] * scale + residuals.at[index];
      }
      values = collect(own.sums, scale, added);
    }
    publish(own.published, values, program_.first_layer + layer);
    if (!has_norm(phase)) store_quad<true>({&item_at<float>(own.residuals)}, 0, 4, values);
    if (own.kept != nullptr) store_quad<true>({own.kept}, 0, 4, values);
    clear(own.sums);
    if (is_gated) clear(gated_sums);
  }

  // The blocks share out a layer's norms and biases, and each takes its own keys.
  __device__ __forceinline__ void prefetch(int layer) const {
    const auto* vector = static_cast<const char*>(program_.tensor(layer, min(lane_, kLayerVectors - 1)));
    const int bytes = vector == nullptr || lane_ >= kLayerVectors ? 0 : program_.vector_bytes[lane_];
#pragma unroll 1
    for (int byte = blockIdx.x * kLineBytes; byte < bytes; byte += gridDim.x * kLineBytes)
      prefetch_to_l2(vector + byte);
    prefetch_keys(program_, layer, lane_);
    __syncwarp();
  }

  const Program& program_;
  int warp_;
  int lane_;
  int token_;
  int first_output_;
};

}  // namespace opsmith::inference::resident
