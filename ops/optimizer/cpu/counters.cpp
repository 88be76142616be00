#include "cpu/counters.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace opsmith::optimizer {
namespace {

std::atomic<int64_t>& atomic_in(const Tensor& counter) {
  static_assert(std::atomic<int64_t>::is_always_lock_free && sizeof(std::atomic<int64_t>) == sizeof(int64_t));
  return *counter.has_type(Type::kInt64).has_shape({}).data<std::atomic<int64_t>>();
}

}  // namespace

void raise_counter(const Context& /*context*/, const Tensor& counter) { ++atomic_in(counter); }

// Each sleep is a sixteenth of the wait so far, so it adds little to a short wait and wakes seldom in a long one.
bool await_counter(const Context& /*context*/, const Tensor& counter, int64_t least, double seconds) {
  using Seconds = std::chrono::duration<double>;
  const std::atomic<int64_t>& value = atomic_in(counter);
  const auto start = std::chrono::steady_clock::now();
  while (value < least) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (!(waited.count() < seconds)) return false;
    std::this_thread::sleep_for(std::clamp(waited / 16, Seconds(20e-6), Seconds(1e-3)));
  }
  return true;
}

}  // namespace opsmith::optimizer
