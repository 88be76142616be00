// Memory for a check's tensors, on the CPU or a GPU.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "opsmith/abi.h"

namespace opsmith::check {

// Frees what it gave out when it is destroyed. Failures throw Error.
class Memory {
 public:
  virtual ~Memory() = default;

  // Aligned to 256 bytes.
  virtual void* copy_in(std::span<const std::byte> content) = 0;
  virtual void copy_out(const void* address, std::span<std::byte> content) = 0;
  // Waits for queued work. A kernel's fault shows here.
  virtual void wait() = 0;
};

// A GPU stays current on this thread while its memory lives.
std::unique_ptr<Memory> memory_on(OpsmithDevice device);

}  // namespace opsmith::check
