// How an op reports failure. The exception never leaves the library: op.hpp turns it into a status and a message.
#pragma once

#include <cstdint>
#include <cstdio>
#include <exception>
#include <type_traits>

#include "opsmith/abi.h"

namespace opsmith {

class OpError : public std::exception {
 public:
  // Joins the parts, which are C strings and numbers, into the message.
  template <class... Parts>
  explicit OpError(int32_t status, const Parts&... parts) : status_(status) {
    (append(parts), ...);
  }

  int32_t status() const { return status_; }
  const char* what() const noexcept override { return message_; }

 private:
  static constexpr int kCapacity = 512;

  template <class Part>
  void append(const Part& part) {
    char* end = message_ + length_;
    const auto room = static_cast<size_t>(kCapacity - length_);
    if constexpr (std::is_floating_point_v<Part>) {
      length_ += std::snprintf(end, room, "%g", static_cast<double>(part));
    } else if constexpr (std::is_integral_v<Part>) {
      length_ += std::snprintf(end, room, "%lld", static_cast<long long>(part));
    } else {
      length_ += std::snprintf(end, room, "%s", static_cast<const char*>(part));
    }
    if (length_ >= kCapacity) length_ = kCapacity - 1;
  }

  int32_t status_;
  int length_ = 0;
  char message_[kCapacity] = {};
};

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw OpError(OPSMITH_INVALID_ARGUMENT, parts...);
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) reject(parts...);
}

}  // namespace opsmith
