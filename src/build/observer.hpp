// How a caller follows a build and stops it.
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith {

// Either function may be empty. Both are called on the caller's own thread, and never on a cache hit.
struct Observer {
  static constexpr std::chrono::milliseconds kInterval{50};

  // Gets text that is safe to print, with no newline at its end: a compiler's warnings, or a line such as
  // "[2/5] transformer_inference (cpu): cpu/kernels.cpp for avx2".
  std::function<void(const std::string& line)> progress{};
  // Asked every kInterval. On true the compilers are killed and the build throws Error.
  std::function<bool()> cancelled{};

  void tell(const std::string& text) const {
    if (progress) progress(printable(text));
  }

  void stop_if_cancelled() const {
    if (cancelled && cancelled()) throw Error("the build was cancelled");
  }
};

}  // namespace opsmith
