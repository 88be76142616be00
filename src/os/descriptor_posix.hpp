// What the *_posix.cpp files share.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "base/error.hpp"

namespace opsmith {

[[noreturn]] inline void throw_system_error(const std::string& what, int code = errno) {
  throw Error(what + ": " + std::generic_category().message(code));
}

// Owns a file descriptor, which may be the -1 of a failed call.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int number() const { return number_; }

  // Appends what one read gives. Returns its size: 0 at the end and -1, with errno set, on failure.
  ssize_t read_into(std::string& text) const {
    char buffer[1 << 14];
    ssize_t count = read(number_, buffer, sizeof buffer);
    while (count < 0 && errno == EINTR) count = read(number_, buffer, sizeof buffer);
    if (count > 0) text.append(buffer, static_cast<size_t>(count));
    return count;
  }

 private:
  int number_;
};

}  // namespace opsmith
