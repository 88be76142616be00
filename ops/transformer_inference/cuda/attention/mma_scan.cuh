// Decode attention's pass over a 16-bit cache on tensor cores, for up to 8 query heads of one key head (GQA). The warps
// take chunks of 16 keys in turn. Each has a ring of chunks in shared memory (cp.async), and needs no barrier:
//
//   S  = Q Kᵀ     A: the heads' leading bits in rows 0-7, their remainders in rows 8-15     B: the keys
//   Oᵀ = Vᵀ Pᵀ    A: the values     B: the weights as S leaves them; once the leading bits and once the remainders
//
// With both parts of each query and weight, the result is as precise as a float32 model needs.
#pragma once

#include "common/online_softmax.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/split_operands.cuh"

namespace opsmith::inference {

template <class Element, int Size>
class MmaScan {
 public:
  static constexpr int kRegisters = Size == 64 ? 128 : 168;

  // Starts to load cached keys, so make it before waiting for the queries. `rings` has kRingBytes for each warp.
  __device__ __forceinline__ MmaScan(const Mask& mask, const KeySplit& own, char* rings)
      : mask_(mask),
        own_(own),
        ring_(reinterpret_cast<Chunk*>(rings + warp_index() * kRingBytes)),
        first_((own.begin & -kChunkKeys) + warp_index() * kChunkKeys),
        chunks_(own.begin < own.end && first_ < own.end ? (own.end - 1 - first_) / step() + 1 : 0) {
#pragma unroll 1
    for (int chunk = 0; chunk < kStages; ++chunk) load(chunk);
  }

  // Leaves a record for each head at the start of the warp's ring, and ends with a barrier.
  __device__ __forceinline__ void run(const DecodeRoom& room, float scale) {
    take_queries(room, scale);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const int first = first_ + chunk * step();
      Chunk& loaded = ring_[chunk % kStages];
      Quad scores = biases(first);
      wait_for_groups<kStages - 1>();
      __syncwarp();
      if (own_.has_staged_key() && own_.end_of_cached - first < kChunkKeys)
        take_staged(room, loaded, own_.end_of_cached - first);
      scores.add(products(loaded));
      absorb(scores, loaded);
      __syncwarp();
      load(chunk + kStages);
    }
    record();
    synchronize(own_.threads);
  }

 private:
  static constexpr int kChunkKeys = 16;
  using Tile = SharedTile<Element, kChunkKeys, Size>;
  struct Chunk {
    Tile keys;
    Tile values;
  };
  static constexpr int kStages = kRingBytes / sizeof(Chunk);

  __device__ __forceinline__ static int g() { return lane_index() / 4; }
  __device__ __forceinline__ static int t() { return lane_index() % 4; }
  __device__ __forceinline__ int step() const { return own_.warps() * kChunkKeys; }

  // Keys outside the split become zeros. The lanes look up the pages of 32 chunks at once.
  __device__ __forceinline__ void load(int chunk) {
    constexpr int kVectors = Size / kPerVector<Element>;
    if (chunk < chunks_) {
      const int first = first_ + chunk * step();
      if (chunk % kWarpSize == 0)
        page_ = own_.cached.page(first + lane_index() * step(), chunk + lane_index() < chunks_);
      const int own_row = lane_index() / kVectors;
      const int column = lane_index() % kVectors * kPerVector<Element>;
      const char* from =
          own_.cached.key_in(__shfl_sync(kAllLanes, page_, chunk), first + own_row) + column * sizeof(Element);
      const unsigned slot_stride = own_.cached.slot_stride();
      const int begin = own_.begin - first - own_row;
      const int end = column < own_.size ? own_.end_of_cached - first - own_row : 0;
      Chunk& to = ring_[chunk % kStages];
#pragma unroll
      for (int row = 0; row < kChunkKeys; row += kWarpSize / kVectors) {
        const auto copy = [&](Tile& tile, const char* source) {
          copy_async(reinterpret_cast<uint4*>(tile.at(row & ~7, own_row + (row & 7), 0, column)),
                     reinterpret_cast<const uint4*>(source + row * slot_stride), row >= begin && row < end);
        };
        copy(to.keys, from);
        copy(to.values, from + own_.cached.value_offset());
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void take_queries(const DecodeRoom& room, float scale) {
    const float* query = room.query(min(g(), own_.heads - 1));
#pragma unroll
    for (int part = 0; part < Size / 16; ++part) {
      // Lanes past the head's end read its last elements, against keys of zero.
      const auto pair = [&](int column) {
        return *reinterpret_cast<const float2*>(query + min(column, own_.size - 2));
      };
      const float2 low = pair(16 * part + 2 * t());
      const float2 high = pair(16 * part + 2 * t() + 8);
      queries_[part] = split<Element>({low.x, low.y, high.x, high.y}, scale);
    }
  }

  __device__ __forceinline__ void take_staged(const DecodeRoom& room, Chunk& chunk, int slot) const {
    if (const int column = 4 * lane_index(); column < own_.size) {
      const auto put = [&](Tile& tile, const float* head) {
        Packet<Element, 4>::rounded(Packet<float, 4>::load(head + column)).store(tile.at(0, slot, 0, column));
      };
      put(chunk.keys, room.key);
      put(chunk.values, room.value());
    }
    __syncwarp();
  }

  // A lane has the scores of head g for keys 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ __forceinline__ Quad biases(int first) const {
    const auto key = [&](int index) { return first + index / 2 * 8 + 2 * t() + index % 2; };
    Quad found;
#pragma unroll
    for (int index = 0; index < 4; ++index)
      found.at[index] = key(index) >= own_.begin && key(index) < own_.end ? 0.0F : -INFINITY;
    if (!is_masked_) return found;
    const Mask& mask = reread(mask_);
    const int64_t row = own_.mask_row(mask, opaque(g()));
    // A key outside the split reads its nearest one's bias, so that no load is behind a branch.
#pragma unroll
    for (int index = 0; index < 4; ++index)
      found.at[index] += mask.bias(row, min(max(key(index), own_.begin), own_.end - 1));
    return found;
  }

  __device__ __forceinline__ Quad products(const Chunk& chunk) const {
    float4 sums[2] = {};
#pragma unroll
    for (int part = 0; part < Size / 16; ++part) {
      const uint4 keys = load_across<false>(chunk.keys, 0, 16 * part);
      multiply_add<Element>(sums[0], queries_[part], keys.x, keys.y);
      multiply_add<Element>(sums[1], queries_[part], keys.z, keys.w);
    }
    return {sums[0].x + sums[0].z, sums[0].y + sums[0].w, sums[1].x + sums[1].z, sums[1].y + sums[1].w};
  }

  __device__ __forceinline__ void absorb(Quad scores, const Chunk& chunk) {
    float raised = largest_;
#pragma unroll
    for (const float score : scores.at) raised = fmaxf(raised, score);
    raised = reduce_row(raised, Max{});
    const float keep = power<Base::kE>(largest_ - raised);
    largest_ = raised;
#pragma unroll
    for (float& score : scores.at) score = power<Base::kE>(score - raised);
    total_ = total_ * keep + scores.sum();

    const uint4 weights = split<Element>(scores, 1);
    const float keep_even = __shfl_sync(kAllLanes, keep, 8 * t());
    const float keep_odd = __shfl_sync(kAllLanes, keep, 8 * t() + 4);
#pragma unroll
    for (int part = 0; part < Size / 16; ++part) {
      const uint4 values = load_across<true>(chunk.values, 0, 16 * part);
      float4& sums = sums_[part];
      sums = {sums.x * keep_even, sums.y * keep_odd, sums.z * keep_even, sums.w * keep_odd};
      multiply_add<Element>(sums, values, weights.x, weights.z);
      multiply_add<Element>(sums, values, weights.y, weights.w);
    }
  }

  // The records have room for a padded head, and there are 8 of them.
  __device__ __forceinline__ void record() const {
    auto* records = reinterpret_cast<float*>(ring_);
    float* even = records + 2 * t() * record_floats(Size) + g();
    float* odd = even + record_floats(Size);
#pragma unroll
    for (int part = 0; part < Size / 16; ++part) {
      even[16 * part] = sums_[part].x;
      odd[16 * part] = sums_[part].y;
      even[16 * part + 8] = sums_[part].z;
      odd[16 * part + 8] = sums_[part].w;
    }
    const float total = reduce_row(total_, Sum{});
    if (t() == 0) store_quad<true>({records + g() * record_floats(Size)}, Size, 4, {largest_, total, largest_, total});
  }

  const Mask& mask_;
  const KeySplit& own_;
  Chunk* ring_;
  int first_;  // key of the warp's first chunk
  int chunks_;
  int page_ = 0;
  bool is_masked_ = mask_.data != nullptr;
  uint4 queries_[Size / 16];
  float largest_ = kLowestScore;  // of head g, as is the lane's share of the total
  float total_ = 0;
  float4 sums_[Size / 16] = {};  // elements g and g + 8 of every 16, of heads 2t and 2t + 1
};

}  // namespace opsmith::inference
