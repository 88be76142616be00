// How a caller follows a build and stops it.
#pragma once

#include <functional>
#include <string>

namespace opsmith {

// Either function may be empty. Both are called on the caller's own thread, and never on a cache hit.
struct Observer {
  // Gets a line for the user, with no newline: "[2/5] transformer_inference (cpu): cpu/kernels.cpp for avx2".
  std::function<void(const std::string& line)> progress;
  // Asked about 20 times a second. On true the compilers are killed and the build throws Error.
  std::function<bool()> cancelled;
};

}  // namespace opsmith
