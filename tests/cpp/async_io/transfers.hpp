// What the tests of the async_io op share.
#pragma once

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <string>

#include "async_io/queue.hpp"
#include "async_io/system.hpp"
#include "opsmith/error.hpp"

namespace opsmith::async_io {

inline std::string random_bytes(int64_t size, unsigned seed) {
  std::minstd_rand generator(seed + 1);
  std::string bytes(static_cast<size_t>(size), '\0');
  for (char& byte : bytes) byte = static_cast<char>(generator() >> 8);
  return bytes;
}

// Bytes that start `shift` after a page boundary.
class Buffer {
 public:
  explicit Buffer(const std::string& bytes, int64_t shift = 0)
      : size_(std::ssize(bytes)), storage_(bytes.size() + static_cast<size_t>(direct_alignment() + shift), '\0') {
    start_ = -reinterpret_cast<uintptr_t>(storage_.data()) % static_cast<uintptr_t>(direct_alignment()) +
             static_cast<size_t>(shift);
    bytes.copy(storage_.data() + start_, bytes.size());
  }

  Extent at(int64_t offset) { return {reinterpret_cast<std::byte*>(storage_.data() + start_), size_, offset}; }
  std::string bytes() const { return storage_.substr(start_, static_cast<size_t>(size_)); }

 private:
  int64_t size_;
  std::string storage_;
  size_t start_ = 0;
};

// The message of the OpError that `action` throws, or else nothing.
template <class Action>
std::string failure_of(Action action) {
  try {
    action();
  } catch (const OpError& error) {
    return error.what();
  }
  return {};
}

inline std::string outcome(Queue& queue, int64_t ticket = std::numeric_limits<int64_t>::max()) {
  std::string failure = failure_of([&] { EXPECT_TRUE(queue.wait(ticket, std::chrono::minutes(5))); });
  queue.forget_failures(ticket);
  return failure;
}

}  // namespace opsmith::async_io
