// The host's memory.
#include <algorithm>
#include <limits>
#include <new>

#include "os/environment.hpp"
#include "os/virtual_memory.hpp"
#include "runtime/allocators.hpp"

namespace opsmith::runtime {
namespace {

// From this size a buffer comes straight from the system, since the C library may keep what is freed.
constexpr size_t kLargeBuffer = size_t{1} << 18;
// Asking how much memory is free reads several files, so an arena asks once for this much growth.
constexpr size_t kCheckedGrowth = size_t{1} << 24;

size_t host_available() { return free_memory().value_or(std::numeric_limits<size_t>::max()); }

class CpuArena final : public Arena {
 public:
  CpuArena(Buffer range, size_t most) : range_(std::move(range)), most_(most) {}

  std::byte* grow(size_t bytes, Stream& /*stream*/) override {
    if (bytes <= size_) return range_.get();
    check_reserved(bytes, most_);
    const size_t size = std::min(round_up_to(bytes, kCommitGranule), most_);
    const size_t more = size - size_;
    // Linux promises memory that it does not have, and kills the process that then touches it.
    const bool fits = size / kCheckedGrowth == size_ / kCheckedGrowth || more <= host_available();
    if (!fits || !commit_memory(range_.get() + size_, more)) throw_out_of_memory("cpu", more, host_available());
    size_ = size;
    return range_.get();
  }

 private:
  Buffer range_;
  size_t most_;
  size_t size_ = 0;
};

class CpuAllocator final : public Allocator {
 public:
  Buffer allocate(size_t bytes) override {
    constexpr std::align_val_t kAlignment{kBufferAlignment};
    if (bytes >= kLargeBuffer) {
      if (Buffer range = reserve_addresses(bytes); range && commit_memory(range.get(), bytes)) return range;
    } else if (void* start = operator new(bytes, kAlignment, std::nothrow)) {
      return {static_cast<std::byte*>(start), [](std::byte* small) { operator delete(small, kAlignment); }};
    }
    throw_out_of_memory("cpu", bytes, host_available());
  }

  Buffer allocate_host(size_t bytes) override { return allocate(bytes); }

  std::unique_ptr<Arena> reserve(size_t most) override {
    if (Buffer range = reserve_addresses(most)) return std::make_unique<CpuArena>(std::move(range), most);
    return Allocator::reserve(most);  // as under `ulimit -v`
  }

  size_t available() override { return host_available(); }
};

}  // namespace

std::shared_ptr<Allocator> cpu_allocator() { return std::make_shared<CpuAllocator>(); }

}  // namespace opsmith::runtime
