#pragma once

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <vector>

namespace opsmith::bridge {

// Keeps the last few blocks that calls with long lists have used. malloc would hand them back to the system, and the
// next step would fault every page in again. Use it only with the GIL held.
class SpareMemory final : public std::pmr::memory_resource {
 public:
  SpareMemory() { spare_.reserve(kMostBlocks); }
  SpareMemory(const SpareMemory&) = delete;
  SpareMemory& operator=(const SpareMemory&) = delete;
  ~SpareMemory() override { std::for_each(spare_.begin(), spare_.end(), release); }

 private:
  static constexpr size_t kMostBlocks = 16;
  static constexpr size_t kLargestBlock = size_t{4} << 20;

  struct Block {
    void* address;
    size_t bytes;
    size_t alignment;
  };

  static void release(const Block& block) {
    std::pmr::new_delete_resource()->deallocate(block.address, block.bytes, block.alignment);
  }

  void* do_allocate(size_t bytes, size_t alignment) override {
    const auto found = std::find_if(spare_.begin(), spare_.end(), [&](const Block& block) {
      return block.bytes == bytes && block.alignment == alignment;
    });
    if (found == spare_.end()) return std::pmr::new_delete_resource()->allocate(bytes, alignment);
    void* address = found->address;
    spare_.erase(found);
    return address;
  }

  void do_deallocate(void* address, size_t bytes, size_t alignment) override {
    if (bytes > kLargestBlock) return release({address, bytes, alignment});
    if (spare_.size() == kMostBlocks) {
      release(spare_.front());
      spare_.erase(spare_.begin());
    }
    spare_.push_back({address, bytes, alignment});
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::vector<Block> spare_;
};

}  // namespace opsmith::bridge
