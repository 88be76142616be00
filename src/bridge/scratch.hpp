// What one call needs until it returns.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "bridge/python.hpp"

namespace opsmith::bridge {

// Lives on the stack, so that an ordinary call never allocates.
class Scratch {
 public:
  explicit Scratch(std::pmr::memory_resource& overflow) : memory_(buffer_.data(), buffer_.size(), &overflow) {}

  template <class Item>
  std::span<Item> allocate(size_t count) {
    static_assert(std::is_trivially_destructible_v<Item>);
    Item* items = std::pmr::polymorphic_allocator<Item>(&memory_).allocate(count);
    std::uninitialized_value_construct_n(items, count);
    return {items, count};
  }

  PyObject* keep(Ref object) { return kept_.emplace_back(std::move(object)).get(); }
  std::span<const Ref> kept() const { return kept_; }

 private:
  std::array<std::byte, 4096> buffer_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::vector<Ref> kept_{&memory_};
};

}  // namespace opsmith::bridge
