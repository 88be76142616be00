// What happens to a new query or key before attention: an RMSNorm of the head, if the model has one, and then RoPE.
#pragma once

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

// RoPE, on one pair.
__device__ __forceinline__ void rotate(float& low, float& high, float cosine, float sine) {
  const float rotated = low * cosine - high * sine;
  high = high * cosine + low * sine;
  low = rotated;
}

// A lane's eight elements of a head whose size is a multiple of 8. RoPE's pairs stay within a lane:
//
//   head   | lane 0 | lane 1 || lane 0 | lane 1 || lane 2 || lane 2 |
//            low                high               low       high
//            rotated                               unrotated, a multiple of 8 too
struct HeadSlice {
  Quad halves[2];
};

// Which elements those are. A power of two of neighbouring lanes share a head, and spare ones repeat its last slice.
struct SlicePlace {
  int offsets[2];
  int lanes;
  bool is_spare;

  __device__ __forceinline__ SlicePlace(const Heads& heads, int lanes_of_head, unsigned thread) : lanes(lanes_of_head) {
    const int half = static_cast<int>(heads.size) >> 1;
    const int pairs = half - (static_cast<int>(heads.unrotated) >> 1);
    const int first = 4 * static_cast<int>(thread & (lanes - 1));
    is_spare = first >= half;
    const int pair = min(first, half - 4);
    offsets[0] = pair + (pair < pairs ? 0 : pairs);
    offsets[1] = pair + (pair < pairs ? pairs : half);
  }

  template <bool Aligned = true, class Element>
  __device__ __forceinline__ HeadSlice load(const Element* head) const {
    return {{load_quad<Aligned>(head + offsets[0], 4), load_quad<Aligned>(head + offsets[1], 4)}};
  }

  __device__ __forceinline__ void store(Floats head, const HeadSlice& slice) const {
    if (is_spare) return;
    store_quad<true>(head, offsets[0], 4, slice.halves[0]);
    store_quad<true>(head, offsets[1], 4, slice.halves[1]);
  }
};

// The norm and RoPE of one token's queries or keys. Make it first, so that its part of RoPE's table loads while the
// head is on its way.
class HeadTransform {
 public:
  enum class Of { kKey, kValue, kQuery };

  __device__ __forceinline__ HeadTransform(const Attention& job, int64_t token, const SlicePlace& place)
      : job_(job), place_(place) {
    if (job.rope != nullptr) rope_ = place.load(job.rope + token * job.heads.size);
  }

  // The whole warp calls it. A value stays as it is.
  __device__ __forceinline__ void apply(HeadSlice& slice, Of kind) const {
    auto& [low, high] = slice.halves;
    const Scoring& scoring = job_.scoring;
    if (scoring.query_norm.weight) {
      const float squares =
          reduce_lanes(place_.is_spare ? 0.0F : low.dot(low) + high.dot(high), Sum{}, 1, place_.lanes);
      const bool is_key = kind == Of::kKey;
      const Norm norm{{is_key ? scoring.key_norm.weight.data : scoring.query_norm.weight.data,
                       is_key ? scoring.key_norm.weight.type : scoring.query_norm.weight.type},
                      {},
                      job_.heads.size,
                      is_key ? scoring.key_norm.epsilon : scoring.query_norm.epsilon,
                      is_key ? scoring.key_norm.offset : scoring.query_norm.offset};
      if (kind != Of::kValue) normalize(slice, norm, squares);
    }
    if (job_.rope == nullptr || kind == Of::kValue) return;
#pragma unroll
    for (int index = 0; index < 4; ++index)
      rotate(low.at[index], high.at[index], rope_.halves[0].at[index], rope_.halves[1].at[index]);
  }

 private:
  __device__ __forceinline__ void normalize(HeadSlice& slice, const Norm& norm, float squares) const {
    const HeadSlice weights = with_element(
        norm.weight.type, [&](auto element) { return place_.load<false>(norm.weight.as<decltype(element)>()); });
    const float scale = norm.scale(squares);
#pragma unroll
    for (int index = 0; index < 8; ++index)
      slice.halves[index / 4].at[index % 4] *= scale * (norm.offset + weights.halves[index / 4].at[index % 4]);
  }

  const Attention& job_;
  const SlicePlace& place_;
  HeadSlice rope_{};  // cosines and sines
};

}  // namespace opsmith::inference
