// A tile of any array as floats. One loop over floats then serves every mix of types and layouts, and the last, short
// tile too.
#pragma once

#include <algorithm>

#include "common/simd.hpp"
#include "cpu/kernels.hpp"

namespace opsmith::OPSMITH_ISA {

using optimizer::kTile;

OPSMITH_INLINE void widen_tile(Floats from, float* to) {
  with_element(from.type, [&](auto element) {
    for (int at = 0; at < kTile; at += kLanes) store(to + at, load(from.as<decltype(element)>() + at));
  });
}

OPSMITH_INLINE void narrow_tile(const float* from, Floats to) {
  with_element(to.type, [&](auto element) {
    for (int at = 0; at < kTile; at += kLanes) store(to.as<decltype(element)>() + at, load(from + at));
  });
}

// `Whole` promises full tiles of a flat array. Its floats are then used where they lie.
template <bool Whole>
class Tile {
 public:
  Tile(const optimizer::Slot& slot, int role)
      : array_(slot.arrays[role]), layout_(slot.layouts ? &slot.layouts->of[role] : nullptr), total_(slot.count) {}

  Type type() const { return array_.type; }

  OPSMITH_INLINE float* read(int64_t first) {
    if (!is_whole(first)) {
      std::fill_n(values_, kTile, 0.0F);
      visit(first, [&](int at, int64_t offset) { values_[at] = array_.get(offset); });
      return values_;
    }
    if (array_.type == Type::kFloat32) return array_.as<float>() + first;
    widen_tile({array_.as<uint16_t>() + first, array_.type}, values_);
    return values_;
  }

  OPSMITH_INLINE void write(int64_t first, const float* values) const {
    if (!is_whole(first)) {
      visit(first, [&](int at, int64_t offset) { array_.set(offset, values[at]); });
    } else if (const Floats to = array_ + first; to.data != values) {
      narrow_tile(values, to);
    }
  }

  // The processor's own prefetcher stops at each page, and a step walks several arrays at once.
  OPSMITH_INLINE void look_ahead(int64_t first) const {
    if constexpr (Whole) {
      constexpr int kLine = 64;
      constexpr int kAhead = 2048;
      const char* bytes = (array_ + first).template as<char>() + kAhead;
      for (int at = 0; at < kTile * size_of(array_.type); at += kLine) prefetch(bytes + at);
    }
  }

 private:
  OPSMITH_INLINE bool is_whole(int64_t first) const {
    return Whole || (first + kTile <= total_ && (layout_ == nullptr || layout_->is_flat()));
  }

  template <class Body>
  void visit(int64_t first, Body body) const {
    static constexpr Layout kFlat;
    for_each_offset(layout_ != nullptr ? *layout_ : kFlat, first,
                    static_cast<int>(std::min<int64_t>(kTile, total_ - first)), body);
  }

  Floats array_;
  const Layout* layout_;
  int64_t total_;
  alignas(64) float values_[kTile];
};

}  // namespace opsmith::OPSMITH_ISA
