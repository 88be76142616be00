#include "block.hpp"

#include <algorithm>
#include <cstring>
#include <new>

#include "system.hpp"

namespace opsmith::async_io {

std::string BlockMover::move(File& file, Direction direction, Extent block) {
  const int64_t page = direct_alignment();
  bool may_be_direct = file.allows_direct();
  for (Extent rest = block; rest.size > 0;) {
    const int64_t to_next_page = page - rest.offset % page;
    IoResult result;
    if (may_be_direct && to_next_page == page && rest.size >= page) {
      result = move_direct(file, direction, {rest.data, rest.size / page * page, rest.offset});
      // Some file systems open a file for direct I/O and then refuse it, or want a larger alignment.
      if (result.error == std::errc::invalid_argument) {
        may_be_direct = false;
        continue;
      }
    } else {
      const int64_t size = may_be_direct ? std::min(rest.size, to_next_page) : rest.size;
      result = file.transfer(direction, Mode::kBuffered, rest.data, size, rest.offset);
    }
    if (result.error == std::errc::interrupted) continue;
    if (result.error) return result.error.message();
    if (result.bytes == 0) return direction == Direction::kRead ? "the file is too short" : "the drive took no bytes";
    rest = {rest.data + result.bytes, rest.size - result.bytes, rest.offset + result.bytes};
  }
  return {};
}

IoResult BlockMover::move_direct(File& file, Direction direction, Extent rest) {
  if (reinterpret_cast<uintptr_t>(rest.data) % static_cast<uintptr_t>(direct_alignment()) == 0) {
    return file.transfer(direction, Mode::kDirect, rest.data, rest.size, rest.offset);
  }
  std::byte* bounce = bounce_buffer();
  if (bounce == nullptr) return {.error = std::make_error_code(std::errc::not_enough_memory)};
  const int64_t size = std::min(rest.size, kBounceBytes);
  if (direction == Direction::kWrite) std::memcpy(bounce, rest.data, static_cast<size_t>(size));
  const IoResult result = file.transfer(direction, Mode::kDirect, bounce, size, rest.offset);
  if (direction == Direction::kRead) std::memcpy(rest.data, bounce, static_cast<size_t>(result.bytes));
  return result;
}

std::byte* BlockMover::bounce_buffer() {
  const auto page = static_cast<uintptr_t>(direct_alignment());
  if (!bounce_storage_) bounce_storage_.reset(new (std::nothrow) std::byte[kBounceBytes + page]);
  if (!bounce_storage_) return nullptr;
  return bounce_storage_.get() + (page - reinterpret_cast<uintptr_t>(bounce_storage_.get()) % page);
}

}  // namespace opsmith::async_io
