// One key head of one sequence in one layer of the KV cache: what Batch::key_offset needs, kept in few registers.
#pragma once

#include "common/packets.cuh"
#include "common/shared_tile.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

// Offsets count bytes, so that one piece of code serves every type.
class CachedHead {
 public:
  __device__ __forceinline__ CachedHead(const Batch& batch, int layer, int sequence, int key_head) {
    const KvCache& cache = batch.cache;
    const int shift = cache.data.type == Type::kFloat32 ? 2 : 1;
    const int64_t first = layer * cache.layer_stride + key_head * cache.head_stride;
    start_ = cache.data.as<char>() + ((first + (batch.dense() ? sequence * cache.page_stride : 0)) << shift);
    pages_ = batch.dense() ? nullptr : batch.page_table + sequence * batch.table_stride;
    page_stride_ = cache.page_stride << shift;
    slot_stride_ = static_cast<unsigned>(cache.slot_stride) << shift;
    value_offset_ = cache.value_offset << shift;
    page_shift_ = cache.page_shift;
  }

  // Reads the page table only if `valid`. The 16 positions from a multiple of 16 on lie in one page.
  __device__ __forceinline__ int page(int position, bool valid) const {
    return valid && pages_ != nullptr ? __ldg(pages_ + (position >> page_shift_)) : 0;
  }
  __device__ __forceinline__ char* key_in(int page, int position) const {
    return start_ + page * page_stride_ + uint64_t{slot_stride_} * static_cast<unsigned>(slot(position));
  }
  __device__ __forceinline__ char* key(int position, bool valid = true) const {
    return key_in(page(position, valid), position);
  }
  // Opaque, or its multiples would be kept in registers throughout a loop.
  __device__ __forceinline__ unsigned slot_stride() const { return opaque(static_cast<int>(slot_stride_)); }
  __device__ __forceinline__ int64_t value_offset() const { return value_offset_; }

  // How many positions of its page come before this one.
  __device__ __forceinline__ int slot(int position) const { return position & ((1 << page_shift_) - 1); }

  // `threads` threads bring the keys and values from `begin` to `end`, of `bytes` each, into the L2 cache.
  __device__ __forceinline__ void prefetch(int begin, int end, int bytes, int thread, int threads) const {
    constexpr int kLineBytes = 128;
#pragma unroll 1
    for (int position = end - 1 - thread; position >= begin; position -= threads) {
      const char* row = key(position);
#pragma unroll 1
      for (int byte = 0; byte < bytes; byte += kLineBytes) {
        prefetch_to_l2(row + byte);
        prefetch_to_l2(row + value_offset_ + byte);
      }
    }
  }

 private:
  char* start_;
  const int32_t* pages_;
  int64_t page_stride_;
  int64_t value_offset_;
  unsigned slot_stride_;
  int page_shift_;
};

}  // namespace opsmith::inference
