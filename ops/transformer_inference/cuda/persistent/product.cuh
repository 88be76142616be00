// One product of the persistent kernel. A warp owns every eighth slice of the columns: it waits for those inputs alone,
// and multiplies them by the block's rows. The warps meet once, to add up.
#pragma once

#include "cuda/persistent/exchange.cuh"
#include "cuda/persistent/ring.cuh"
#include "cuda/row_moments.cuh"

namespace opsmith::inference::persistent {

// The stages that a warp takes into registers at a time. The first are there before the input is.
inline constexpr int kHeldStages = 4;

// A phase's shared memory. Phases take turns with two of `moments` and of `sums`, as a warp may be one phase ahead.
struct Scratch {
  InputSlice* inputs;
  float2 (*moments)[kWarps];
  float (*sums)[kWarps];  // for each of the block's rows
};

// A bias or a residual, left as it is stored so that nothing waits for the load.
class StoredFloat {
 public:
  __device__ __forceinline__ StoredFloat(bool wanted, Floats from, int index) {
    const void* address = (from + index).data;
    if (!wanted || !from) return;
    if (from.type == Type::kFloat32) {
      asm volatile("ld.global.b32 %0, [%1];" : "=r"(bits_) : "l"(address) : "memory");
    } else {
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits_) : "l"(address) : "memory");
    }
  }

  __device__ __forceinline__ float widened(Type type) const {
    const auto half = static_cast<uint16_t>(bits_);
    return type == Type::kFloat32 ? __uint_as_float(bits_) : type == Type::kFloat16 ? widen(Float16{half}) : widen(Bfloat16{half});
  }

 private:
  uint32_t bits_ = 0;
};

// The warp's slices of the input. An RMSNorm's scale is left to the end.
template <class Stored>
class WarpInputs {
 public:
  __device__ __forceinline__ WarpInputs(const PhaseShape& shape, const Norm& norm) : shape_(shape), norm_(norm) { fetch_norm(warp()); }

  __device__ __forceinline__ void receive(const float* x, const Scratch& scratch) {
    const MomentSums sums = gather(x, scratch.inputs);
    TRACE(2);
    if (norm_.weight) sums.share((*scratch.moments)[warp()], kWarpSize);
    Moments moments{0, 1};
    if (norm_.centres()) {
      synchronize_attention_threads();
      moments = sums.join(*scratch.moments, norm_);
    }
    __syncwarp();
    const int octet = threadIdx.x % kSliceOctets;
    for (int first = warp(); first < shape_.slices; first += 2 * kWarps) {
      const int slice = half_warps_slice(first);
      InputSlice& own = scratch.inputs[slice < shape_.slices ? slice : first];
      Octet values{reinterpret_bits<Quad>(own.part<Stored>(octet, 0)), reinterpret_bits<Quad>(own.part<Stored>(octet, 1))};
      if (norm_.weight) {
        const Octet weight = weight_.widened(norm_.weight.type);
        const Octet bias = bias_.widened(norm_.weight.type);
        fetch_norm(first + 2 * kWarps);
        moments.normalize(values.low, weight.low, bias.low);
        moments.normalize(values.high, weight.high, bias.high);
      }
      __syncwarp();
      own.store<Stored>(slice < shape_.slices, values);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ __forceinline__ static int half_warps_slice(int first) { return first + threadIdx.x / kSliceOctets % 2 * kWarps; }

  __device__ __forceinline__ void fetch_norm(int first_slice) {
    const int column = half_warps_slice(first_slice) * kSliceColumns + threadIdx.x % kSliceOctets * 8;
    weight_.fetch(norm_.weight && column < shape_.columns, norm_.weight, column);
    bias_.fetch(norm_.bias && column < shape_.columns, norm_.bias, column);
  }

  // Leaves each octet, still float32, where its two parts will be.
  __device__ __forceinline__ MomentSums gather(const float* x, InputSlice* inputs) const {
    constexpr int kTogether = 4;
    const int lane = threadIdx.x % kWarpSize;
    MomentSums sums;
    int first = warp();
    do {
      const float* from[kTogether + 1];
      Quad quads[kTogether + 1];
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const int column = (first + index * kWarps) * kSliceColumns + lane * 4;
        from[index] = column < shape_.columns ? x + column : nullptr;
      }
      const bool needs_pivot = first == warp() && norm_.centres();
      from[kTogether] = needs_pivot ? x : nullptr;
      await(from, quads);
      if (needs_pivot) sums = MomentSums(quads[kTogether].at, 4);
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const int slice = first + index * kWarps;
        if (slice >= shape_.slices) break;
        inputs[slice].part<Stored>(lane / 2, lane % 2) = reinterpret_bits<uint4>(quads[index]);
        sums.add(quads[index], from[index] == nullptr ? 0 : 4);
      }
      first += kTogether * kWarps;
    } while (first < shape_.slices);
    return sums;
  }

  const PhaseShape& shape_;
  const Norm& norm_;
  StoredOctet weight_;
  StoredOctet bias_;
};

// A lane's weights of one stage.
template <class Stored>
struct HeldStage {
  static constexpr int kSlices = stage_slices(Stored::kBits) / kWarps;

  typename Stored::Share shares[kSlices];
  float scales[kSlices];

  __device__ __forceinline__ static int slice_of(int piece, int index) { return (piece * kSlices + index) * kWarps + threadIdx.x / kWarpSize; }

  __device__ __forceinline__ void take(const Stage& stage, const PhaseShape& shape, int piece) {
    const int row = threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      const char* from = stage.weights[row] + slice_of(0, index) * Stored::kSliceBytes;
      shares[index].fetch(min(shape.columns - slice_of(piece, index) * kSliceColumns, kSliceColumns), [&](auto words, bool valid, int byte) {
        return valid ? *reinterpret_cast<const decltype(words)*>(from + byte) : words;
      });
      // Bands start at multiples of 8 rows, so the row within one decides where its scales start.
      scales[index] = Stored::kCoded ? stage.scales[row][row * shape.slices % 4 + slice_of(0, index)] : 1.0F;
    }
    RingCursor::release(stage);
  }

  // A row's first two octets go to the instruction's top rows and the others to its bottom rows, and each half meets its
  // own two columns of input: leading bits and remainders. So a row's first lane has one half's sum, and its second
  // lane the other's.
  __device__ __forceinline__ float multiply(const InputSlice* inputs, const PhaseShape& shape, int piece) const {
    using Operand = typename Stored::Operand;
    const int lane = threadIdx.x % kWarpSize;
    float sum = 0;
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      const int slice = slice_of(piece, index);
      const InputSlice& own = inputs[slice < shape.slices ? slice : slice_of(0, 0)];
      float4 products[2] = {};
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        multiply_octets<Operand>(products[octet], shares[index].octet(octet), shares[index].octet(octet + 2),
                                 own.parts[octet + lane / 8 % 2 * 2][lane / 4 % 2][lane % 4]);
      }
      const auto& [first, second] = products;
      const float half = lane % 2 == 0 ? (first.x + first.y) + (second.x + second.y) : (first.z + first.w) + (second.z + second.w);
      const float unscale = std::is_same_v<Operand, Float16> ? own.unscale : 1.0F;
      sum += slice < shape.slices ? half * (scales[index] * Stored::kUnit) * unscale : 0.0F;
    }
    return sum;
  }
};

// Leaves the warp's part of each row's sum in the scratch.
template <class Stored>
__device__ __forceinline__ void multiply_rows(const PhaseShape& shape, const Norm& norm, const float* x, const Scratch& scratch,
                                              RingCursor& ring) {
  WarpInputs<Stored> inputs(shape, norm);
  const int stages = shape.own_bands() * shape.band_stages;
  HeldStage<Stored> held[kHeldStages] = {};
  int next_piece = 0;
  int row = threadIdx.x % kWarpSize / 4;
  float sum = 0;
  for (int first = 0; first < stages; first += kHeldStages) {
    int pieces[kHeldStages];
#pragma unroll
    for (int index = 0; index < kHeldStages; ++index) {
      pieces[index] = next_piece;
      next_piece = next_piece + 1 == shape.band_stages ? 0 : next_piece + 1;
      if (first + index < stages) held[index].take(ring.next_filled(), shape, pieces[index]);
    }
    if (first == 0) {TRACE(1); inputs.receive(x, scratch); TRACE(3);}
    // Without branches, so that the stages' instructions overlap. What lies past the last stage is dropped.
    float parts[kHeldStages];
#pragma unroll
    for (int index = 0; index < kHeldStages; ++index) {
      const float half = held[index].multiply(scratch.inputs, shape, pieces[index]);
      parts[index] = half + __shfl_xor_sync(kAllLanes, half, 1);
    }
#pragma unroll
    for (int index = 0; index < kHeldStages; ++index) {
      sum += parts[index];
      if (first + index < stages && pieces[index] + 1 == shape.band_stages) {
        if (threadIdx.x % 4 == 0) scratch.sums[row][threadIdx.x / kWarpSize] = sum;
        row += kBandRows;
        sum = 0;
      }
    }
  }
}

// A thread finishes the same row of the residual stream in every phase, so it reads back only what it wrote.
__device__ __forceinline__ void run_product(const Program& program, int layer, int phase, const Scratch& scratch, RingCursor& ring) {
  const PhaseShape& shape = program.shapes[phase];
  const int outputs = shape.own_outputs();
  const bool finishes = threadIdx.x < outputs;
  const int output = shape.first_output() + threadIdx.x;
  const auto bias_of = [&](bool wanted, int row) {
    const auto [part, index] = shape.own_row(row);
    return StoredFloat(wanted, {wanted ? program.layers[layer].biases[first_matrix(phase) + part] : nullptr, program.small_type}, index);
  };
  const StoredFloat bias = bias_of(finishes, threadIdx.x);
  const StoredFloat second_bias = bias_of(finishes && shape.gated, outputs + threadIdx.x);
  float* before = phase == kOutput ? program.residual(layer) : program.exchanged(layer, program.shapes[kOutput].output);
  const StoredFloat residual(finishes && !has_norm(phase), {before}, output);

  const Norm norm = program.norm(layer, phase);
  const float* x = phase == kQkv ? program.residual(layer) : program.exchanged(layer, shape.input);
  with_storage(program.coding, program.weight_type, [&](auto stored) { multiply_rows<decltype(stored)>(shape, norm, x, scratch, ring); });
  TRACE(4);
  synchronize_attention_threads();
  if (!finishes) return;

  const float scale = norm.weight && !norm.centres() ? MomentSums().join(*scratch.moments, norm).scale : 1.0F;
  const auto total = [&](int row, const StoredFloat& added) {
    const float* parts = scratch.sums[row];
    return (load_quad<true>(parts, 4).sum() + load_quad<true>(parts + 4, 4).sum()) * scale + added.widened(program.small_type);
  };
  float value = total(threadIdx.x, bias);
  if (phase == kUp) value = activate(program.activation, value);
  if (shape.gated) value *= total(outputs + threadIdx.x, second_bias);
  float* out = phase == kDown ? program.residual(layer + 1) : program.exchanged(layer, shape.output);
  publish(out + output, value + residual.widened(Type::kFloat32));
}

}  // namespace opsmith::inference::persistent
