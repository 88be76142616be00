#include "runtime/memory.hpp"

#include <algorithm>
#include <string>

#include "runtime/allocators.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::runtime {
namespace {

class CopyingArena final : public Arena {
 public:
  CopyingArena(Allocator& allocator, size_t most) : allocator_(allocator), most_(most) {}

  std::byte* grow(size_t bytes, Stream& stream) override {
    if (bytes <= size_) return buffer_.get();
    check_reserved(bytes, most_);
    const size_t roomy = std::clamp(size_ + size_ / 2, bytes, most_);
    try {
      move_to(roomy, stream);
    } catch (const CallError& error) {
      if (error.status() != OPSMITH_OUT_OF_MEMORY || roomy == bytes) throw;
      move_to(bytes, stream);
    }
    return buffer_.get();
  }

 private:
  void move_to(size_t bytes, Stream& stream) {
    Buffer larger = allocator_.allocate(bytes);
    if (buffer_) {
      stream.copy(larger.get(), buffer_.get(), size_);
      stream.wait();  // an allocator of the caller's may hand the old buffer out again at once
    }
    buffer_ = std::move(larger);
    size_ = bytes;
  }

  Allocator& allocator_;
  size_t most_;
  Buffer buffer_;
  size_t size_ = 0;
};

std::string in_mebibytes(size_t bytes) { return std::to_string(bytes >> 20) + " MiB"; }

}  // namespace

void throw_out_of_memory(std::string_view place, size_t wanted, size_t available) {
  throw CallError(OPSMITH_OUT_OF_MEMORY, "out of memory on " + std::string(place) + ": cannot allocate " +
                                             in_mebibytes(std::max(wanted, size_t{1} << 20)) + ", with " +
                                             in_mebibytes(available) + " free");
}

void check_reserved(size_t bytes, size_t most) {
  if (bytes <= most) return;
  throw CallError(OPSMITH_OUT_OF_MEMORY, "out of memory: " + std::to_string(bytes) + " bytes are needed, but " +
                                             std::to_string(most) + " were reserved");
}

std::unique_ptr<Arena> Allocator::reserve(size_t most) { return std::make_unique<CopyingArena>(*this, most); }

std::shared_ptr<Allocator> system_allocator(OpsmithDevice device) {
  return device.type == OPSMITH_DEVICE_CPU ? cpu_allocator() : gpu_allocator(device.index);
}

}  // namespace opsmith::runtime
