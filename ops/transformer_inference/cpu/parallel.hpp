// How the CPU's kernels are spread over the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "cpu/kernels.hpp"
#include "experts.hpp"
#include "opsmith/op.hpp"

namespace opsmith::inference {

inline const CpuKernels& kernels_for(const Context& context) {
  return OPSMITH_FOR_ISA(context.isa(), inference_kernels)();
}

// How many items of `cost` elements each are worth waking a thread for.
inline int64_t grain_for(int64_t cost) {
  constexpr int64_t kElements = 16384;
  return ceil_div(kElements, cost);
}

template <class Body>
void for_each(const Context& context, int64_t count, int64_t cost, Body body) {
  context.parallel_for(count, grain_for(cost), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

// How many threads work of `cost` elements in all is worth.
inline int64_t threads_for(const Context& context, int64_t cost) {
  return std::clamp<int64_t>(cost / grain_for(1), 1, context.threads());
}

// Calls body(task, thread) for each task, with a `thread` below `threads` that no call running meanwhile has. A thread
// takes another task whenever it is free, so a slow core or a long task holds up no other.
template <class Body>
void run_tasks(const Context& context, int64_t tasks, int64_t threads, Body body) {
  std::atomic<int64_t> next = threads;
  context.parallel_for(std::min(threads, tasks), 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(task, begin);
    while (tasks > threads) {
      const int64_t task = next.fetch_add(1, std::memory_order_relaxed);
      if (task >= tasks) break;
      body(task, begin);
    }
  });
}

// Gives each of `threads` threads a share of the work, in `slices` slices. A thread calls start(thread), and then
// body(share, slice, thread) for its own slices in order. After that it helps with the others', so a slow core holds up
// no other, while equal cores each stay with one stretch of memory.
template <class Start, class Body>
void run_shares(const Context& context, int64_t threads, int64_t slices, Start start, Body body) {
  struct alignas(64) Cursor {
    std::atomic<int64_t> next = 1;
  };
  std::vector<Cursor> cursors(slices > 1 ? static_cast<size_t>(threads) : 0);
  context.parallel_for(threads, 1, [&](int64_t thread, int64_t end) {
    start(thread);
    for (int64_t share = thread; share < end; ++share) body(share, 0, thread);
    for (int64_t turn = 0; turn < std::ssize(cursors); ++turn) {
      const int64_t share = (thread + turn) % threads;
      std::atomic<int64_t>& next = cursors[static_cast<size_t>(share)].next;
      while (next.load(std::memory_order_relaxed) < slices) {
        const int64_t slice = next.fetch_add(1, std::memory_order_relaxed);
        if (slice < slices) body(share, slice, thread);
      }
    }
  });
}

// Floats that start a cache line. They are left uninitialised, so pages that no kernel touches take no memory.
class Buffer {
 public:
  static constexpr int64_t kLineFloats = 16;

  // The contents are lost.
  float* reserve(int64_t floats) {
    if (floats > capacity_) {
      const int64_t lines = ceil_div(floats, kLineFloats);
      lines_.reset(new Line[static_cast<size_t>(lines)]);
      capacity_ = lines * kLineFloats;
    }
    return reinterpret_cast<float*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    float values[kLineFloats];
  };

  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

// A buffer cut into a part for each thread. They lie a page apart, so that one core's hardware prefetcher takes no
// lines from another.
class PerThread {
 public:
  PerThread(Buffer& buffer, int64_t threads, int64_t floats)
      : stride_((ceil_div(floats, kPageFloats) + 1) * kPageFloats), floats_(buffer.reserve(threads * stride_)) {}

  float* of(int64_t thread) const { return floats_ + thread * stride_; }

 private:
  static constexpr int64_t kPageFloats = 1024;

  int64_t stride_;
  float* floats_;
};

// What the jobs of one step use in turn. It is not in the caller's workspace, since its size depends on the threads.
struct Scratch {
  Buffer normed;
  Buffer gathered;
  Buffer shared;
  Buffer per_thread;
  std::vector<Span> decodes;
};

void project(const Context& context, const Projection& job, Type model_type, Scratch& scratch);
// A gated job's `out` is float32.
void project(const Context& context, const GroupedProjection& job, Type model_type, Scratch& scratch);
void attend(const Context& context, const Attention& job, const Batch& batch, Scratch& scratch);
// Its second half, once the queries are ready and every key is in the cache.
void attend_cached(const Context& context, const Attention& job, const Batch& batch, Scratch& scratch);

// For column-major weights and at most kMaxPartialTokens tokens. The job's x is already normalised.
void multiply_split_k(const Context& context, const Product& product);

}  // namespace opsmith::inference
