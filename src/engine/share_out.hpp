// A parallel loop whose body may throw.
#pragma once

#include <cstdint>
#include <exception>
#include <mutex>

#include "runtime/threads.hpp"

namespace opsmith::engine {

// Runs body(begin, end) over parts of [0, count), and throws what any of them threw.
template <class Body>
void share_out(const runtime::Threads& threads, int64_t count, int64_t grain, Body body) {
  std::mutex mutex;
  std::exception_ptr failure;
  auto guarded = [&](int64_t begin, int64_t end) noexcept {
    try {
      body(begin, end);
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  };
  const OpsmithTask task = [](int64_t begin, int64_t end, void* closure) {
    (*static_cast<decltype(guarded)*>(closure))(begin, end);
  };
  threads.parallel_for(threads.pool, count, grain, task, &guarded);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace opsmith::engine
