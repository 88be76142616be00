// Memory on a device. It comes uninitialized, and a lack of it throws CallError(OPSMITH_OUT_OF_MEMORY).
#pragma once

#include <cstddef>
#include <memory>

#include "opsmith/abi.h"
#include "runtime/stream.hpp"

namespace opsmith::runtime {

inline constexpr size_t kBufferAlignment = 256;

// Aligned to kBufferAlignment, and never null. It may outlive its allocator.
using Buffer = std::shared_ptr<std::byte>;

// One run of memory that grows at its end. For one thread at a time.
class Arena {
 public:
  virtual ~Arena() = default;

  // Makes it at least `bytes` long, and gives its start. It keeps its contents, but may move, by a copy on `stream`,
  // which must be the stream that uses it. If this throws, the arena stays as it was.
  virtual std::byte* grow(size_t bytes, Stream& stream) = 0;
};

class Allocator {
 public:
  virtual ~Allocator() = default;

  virtual Buffer allocate(size_t bytes) = 0;

  // Host memory to copy from or to. For a GPU it is pinned, so that the copies are asynchronous.
  virtual Buffer allocate_host(size_t bytes) = 0;

  // An empty arena that can grow to `most` bytes. It must not outlive the allocator. By default it grows by allocating
  // a buffer half as large again, and copying.
  virtual std::unique_ptr<Arena> reserve(size_t most);

  // The bytes that could be allocated now.
  virtual size_t available() = 0;
};

// Memory straight from the operating system or NVIDIA's driver, for any thread. Where addresses can be reserved ahead
// of their memory, its arenas never move. Freeing a GPU's memory, or pinned memory, first waits for all the work
// queued on that GPU: it is safe at any time, but slow. Throws Error if there is no such GPU.
std::shared_ptr<Allocator> system_allocator(OpsmithDevice device);

}  // namespace opsmith::runtime
