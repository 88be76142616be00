// Moves one block of a transfer, in as many system calls as that takes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "file.hpp"

namespace opsmith::async_io {

// Bytes in memory, and their place in a file.
struct Extent {
  std::byte* data;
  int64_t size;
  int64_t offset;
};

// Each thread has one. Whole pages of the file go by direct I/O, and the parts of pages at the ends through the cache:
//
//   file    |    page    |    page    |    page    |    page    |
//   block          [ cache ][         direct        ][ cache ]
//
// Where the memory of those pages is not aligned, it passes through a bounce buffer.
class BlockMover {
 public:
  static constexpr int64_t kBounceBytes = int64_t{1} << 20;

  // Says why it failed, or else is empty.
  std::string move(File& file, Direction direction, Extent block);

 private:
  IoResult move_direct(File& file, Direction direction, Extent rest);
  std::byte* bounce_buffer();

  std::unique_ptr<std::byte[]> bounce_storage_;
};

}  // namespace opsmith::async_io
