// A tile of any array as floats. One loop over floats then serves every mix of types and layouts, and the last, short
// tile too.
#pragma once

#include <algorithm>

#include "common/tiles.hpp"
#include "cpu/kernels.hpp"

namespace opsmith::OPSMITH_ISA {

using optimizer::kTile;

class Tile {
 public:
  Tile(const optimizer::Slot& slot, int role)
      : array_(slot.arrays[role]),
        layout_(slot.layouts ? &slot.layouts->of[role] : &kFlat),
        count_(slot.count),
        whole_end_(layout_->is_flat() ? count_ / kTile * kTile : 0) {}

  Type type() const { return array_.type; }

  // A whole tile of a flat float32 array is used where it lies.
  OPSMITH_INLINE float* read(int64_t first) {
    if (first >= whole_end_) {
      gather(first);
    } else if (array_.type == Type::kFloat32) {
      look_ahead<float>(first);
      return array_.as<float>() + first;
    } else {
      look_ahead<uint16_t>(first);
      widen_tile<kTile>({array_.as<uint16_t>() + first, array_.type}, values_);
    }
    return values_;
  }

  OPSMITH_INLINE void write(int64_t first, const float* values) const {
    if (first >= whole_end_) {
      scatter(first, values);
    } else if (array_.type != Type::kFloat32) {
      narrow_tile<kTile>(values, {array_.as<uint16_t>() + first, array_.type});
    } else if (values != array_.as<float>() + first) {
      narrow_tile<kTile>(values, array_.as<float>() + first);
    }
  }

  // The processor's own prefetcher stops at each page, and a step walks several arrays at once.
  template <class Element>
  OPSMITH_INLINE void look_ahead(int64_t first) const {
    constexpr int kAhead = 256;
    constexpr int kPerLine = 64 / sizeof(Element);
    for (int at = 0; at < kTile; at += kPerLine) prefetch<1>(array_.as<Element>() + first + kAhead + at);
  }

 private:
  static constexpr Layout kFlat{};

  int length_from(int64_t first) const { return static_cast<int>(std::min<int64_t>(kTile, count_ - first)); }

  OPSMITH_OUT_OF_LINE void gather(int64_t first) {
    std::fill_n(values_, kTile, 0.0F);
    for_each_offset(*layout_, first, length_from(first),
                    [&](int at, int64_t offset) { values_[at] = array_.get(offset); });
  }

  OPSMITH_OUT_OF_LINE void scatter(int64_t first, const float* values) const {
    for_each_offset(*layout_, first, length_from(first),
                    [&](int at, int64_t offset) { array_.set(offset, values[at]); });
  }

  Floats array_;
  const Layout* layout_;
  int64_t count_;
  int64_t whole_end_;
  alignas(64) float values_[kTile];
};

}  // namespace opsmith::OPSMITH_ISA
