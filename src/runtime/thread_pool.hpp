// The threads that ops run on where torch lends none.
#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/threads.hpp"

namespace opsmith::runtime {

// Threads start at the first loop that needs them, and anew in a forked child. Any thread may run a loop: one that
// finds the pool busy, as a nested one does, runs on its caller alone.
class ThreadPool {
 public:
  // `size` counts the calling thread.
  explicit ThreadPool(int32_t size);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Valid while the pool lives.
  Threads threads();

 private:
  class Crew;

  void run(const Loop& loop) noexcept;
  Crew* crew_of_this_process() noexcept;

  int32_t size_;
  std::atomic<Crew*> crew_ = nullptr;
};

}  // namespace opsmith::runtime
