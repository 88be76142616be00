// Decode attention's pass over a 16-bit cache on tensor cores, for up to 8 query heads of one key head (GQA). The warps
// take chunks of 16 keys in turn, from the last one back, and load them straight into the MMA's operands. A sum does
// not mind the order of its terms, so lane 4g + t can load whole 16-byte vectors:
//
//   S  = Q Kᵀ     A: the heads' leading bits in rows 0-7, their remainders in rows 8-15
//                 B: keys g and g + 8, elements 8t to 8t + 7 of every 32
//   Oᵀ = Vᵀ Pᵀ    A: values 2t, 2t + 1, 2t + 8 and 2t + 9, elements 8g to 8g + 7 of every 64
//                 B: the weights of head g, as S leaves them; once the leading bits and once the remainders
//
// With both parts of each query and weight, the result is as precise as a float32 model needs.
#pragma once

#include "cuda/attention/split_kv.cuh"
#include "cuda/split_operands.cuh"

namespace opsmith::inference {

template <class Element, int Size>
class MmaScan {
 public:
  static constexpr int kRegisters = Size == 64 ? 128 : 168;

  // Starts to load cached keys, so make it before waiting for the queries.
  __device__ __forceinline__ MmaScan(const Mask& mask, const KeySplit& own, int /*lanes*/)
      : mask_(mask), own_(own), first_(((own.end - 1) & -kChunkKeys) - warp() * kChunkKeys) {
    load();
  }

  // Leaves the warps' records in `room`, and ends with a barrier.
  __device__ __forceinline__ void run(const DecodeRoom& room, float scale) {
    if (own_.has_staged_key() && warp() == 0) take_staged(room, own_.end_of_cached - first_);
    while (has_keys()) {
      absorb(scores_of(room, scale));
      first_ -= own_.warps() * kChunkKeys;
      if (has_keys()) load();
    }
    record(room);
    synchronize(own_.threads);
  }

 private:
  static constexpr int kChunkKeys = 16;

  __device__ __forceinline__ int warp() const { return own_.thread / kWarpSize; }
  __device__ __forceinline__ int g() const { return own_.thread % kWarpSize / 4; }
  __device__ __forceinline__ int t() const { return own_.thread % 4; }
  __device__ __forceinline__ bool has_keys() const { return first_ + kChunkKeys > own_.begin && own_.begin < own_.end; }

  // Calls body(vector, slot, element, is_value) for each of the lane's vectors of the chunk.
  template <class Body>
  __device__ __forceinline__ void for_each_vector(Body body) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int part = 0; part < Size / 32; ++part) body(keys_[row][part], 8 * row + g(), 32 * part + 8 * t(), false);
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int part = 0; part < Size / 64; ++part) body(values_[row][part], value_slot(row), 64 * part + 8 * g(), true);
    }
  }
  __device__ __forceinline__ int value_slot(int row) const { return row / 2 * 8 + 2 * t() + row % 2; }

  __device__ __forceinline__ void load() {
    const unsigned slot_stride = own_.cached.slot_stride();
    const char* start = own_.cached.key(first_, has_keys());
    for_each_vector([&](uint4& vector, int slot, int element, bool is_value) {
      const int key = first_ + slot;
      vector = load_streaming<uint4>(
          key >= own_.begin && key < own_.end_of_cached && element < own_.size,
          start + (is_value ? own_.cached.value_offset() : 0) + (slot * slot_stride + 2 * element));
    });
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const int key = first_ + value_slot(row);
      biases_.at[row] = key >= own_.begin && key < own_.end ? 0.0F : -INFINITY;
    }
    const Mask& mask = reread(mask_);
    if (mask.data == nullptr) return;
    const int64_t mask_row = own_.mask_row(mask, opaque(g()));
    // A key outside the split reads its nearest one's bias, so that no load is behind a branch.
#pragma unroll
    for (int row = 0; row < 4; ++row)
      biases_.at[row] += mask.bias(mask_row, min(max(first_ + value_slot(row), own_.begin), own_.end - 1));
  }

  __device__ __forceinline__ void take_staged(const DecodeRoom& room, int own_slot) {
    for_each_vector([&](uint4& vector, int slot, int element, bool is_value) {
      if (slot != own_slot || element >= own_.size) return;
      const auto wide = Packet<float, 8>::load((is_value ? room.value() : room.key) + element);
      vector = {pack<Element>(wide[0], wide[1]), pack<Element>(wide[2], wide[3]), pack<Element>(wide[4], wide[5]),
                pack<Element>(wide[6], wide[7])};
    });
  }

  // Of head g and the values' keys. The queries are read anew each time, since the keys fill the registers.
  __device__ __forceinline__ Quad scores_of(const DecodeRoom& room, float scale) const {
    const float* query = room.query(opaque(min(g(), own_.heads - 1)));
    float4 products[2] = {};
#pragma unroll
    for (int part = 0; part < Size / 32; ++part) {
      // Lanes past the head's end read its last elements, against keys of zero.
      const float* elements = query + min(32 * part + 8 * t(), own_.size - 8);
      const uint4 first = split<Element>(load_quad<true>(elements, 4), scale);
      const uint4 second = split<Element>(load_quad<true>(elements + 4, 4), scale);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4& key = keys_[row][part];
        multiply_add<Element>(products[row], first, key.x, key.y);
        multiply_add<Element>(products[row], second, key.z, key.w);
      }
    }
    Quad scores{products[0].x + products[0].z, products[0].y + products[0].w, products[1].x + products[1].z,
                products[1].y + products[1].w};
    scores.add(biases_);
    return scores;
  }

  __device__ __forceinline__ void absorb(Quad scores) {
    float raised = largest_;
#pragma unroll
    for (const float score : scores.at) raised = fmaxf(raised, score);
    raised = reduce_lanes(raised, Max{}, 1, 4);
    const float keep = __expf(largest_ - raised);
    largest_ = raised;
#pragma unroll
    for (float& score : scores.at) score = __expf(score - raised);
    total_ = total_ * keep + scores.sum();

    const uint4 weights = split<Element>(scores, 1);
    const float keep_even = __shfl_sync(kAllLanes, keep, 8 * t());
    const float keep_odd = __shfl_sync(kAllLanes, keep, 8 * t() + 4);
#pragma unroll
    for (int pair = 0; pair < Size / 16; ++pair) {
      const auto word = [&](int row) {
        const uint4& vector = values_[row][pair / 4];
        return pair % 4 == 0 ? vector.x : pair % 4 == 1 ? vector.y : pair % 4 == 2 ? vector.z : vector.w;
      };
      constexpr unsigned kLowHalves = 0x5410;
      constexpr unsigned kHighHalves = 0x7632;
      const uint4 transposed{__byte_perm(word(0), word(1), kLowHalves), __byte_perm(word(0), word(1), kHighHalves),
                             __byte_perm(word(2), word(3), kLowHalves), __byte_perm(word(2), word(3), kHighHalves)};
      float4& sums = sums_[pair];
      sums = {sums.x * keep_even, sums.y * keep_odd, sums.z * keep_even, sums.w * keep_odd};
      multiply_add<Element>(sums, transposed, weights.x, weights.z);
      multiply_add<Element>(sums, transposed, weights.y, weights.w);
    }
  }

  __device__ __forceinline__ void record(const DecodeRoom& room) const {
    const auto record_of = [&](int head) { return Floats{room.record(head, warp(), own_.warps())}; };
    const float total = reduce_lanes(total_, Sum{}, 1, 4);
    if (t() == 0 && g() < own_.heads)
      store_quad<true>(record_of(g()), own_.size, 4, {largest_, total, largest_, total});
#pragma unroll
    for (int pair = 0; pair < Size / 16; pair += 2) {
      const int element = pair / 4 * 64 + 8 * g() + pair % 4 * 2;
      if (element >= own_.size) continue;
      const float4& a = sums_[pair];
      const float4& b = sums_[pair + 1];
      if (2 * t() < own_.heads) store_quad<true>(record_of(2 * t()), element, 4, {a.x, a.z, b.x, b.z});
      if (2 * t() + 1 < own_.heads) store_quad<true>(record_of(2 * t() + 1), element, 4, {a.y, a.w, b.y, b.w});
    }
  }

  const Mask& mask_;
  const KeySplit& own_;
  int first_;  // key of the warp's chunk
  uint4 keys_[2][Size / 32];
  uint4 values_[4][Size / 64];
  Quad biases_;                   // of the values' keys
  float largest_ = kLowestScore;  // of head g, as is the lane's share of the total
  float total_ = 0;
  float4 sums_[Size / 16] = {};  // two elements of heads 2t and 2t + 1 each
};

}  // namespace opsmith::inference
