// Where the elements of a strided tensor lie, when they are visited in some order of its axes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "common/host_device.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith {

struct Layout {
  static constexpr int kMostAxes = 12;

  // Innermost first. The size of the outermost axis is never needed, so the default serves any dense tensor.
  int axes = 1;
  int64_t sizes[kMostAxes] = {};
  int64_t strides[kMostAxes] = {1};

  OPSMITH_INLINE bool is_flat() const { return axes == 1 && strides[0] == 1; }

  OPSMITH_INLINE int64_t offset(int64_t index) const {
    int64_t sum = 0;
    for (int axis = 0; axis + 1 < axes; ++axis) {
      sum += index % sizes[axis] * strides[axis];
      index /= sizes[axis];
    }
    return sum + index * strides[axes - 1];
  }
};

// Calls body(n, offset) for the `count` elements from `first` on, with one division for each row, not each element.
template <class Body>
OPSMITH_INLINE void for_each_offset(const Layout& layout, int64_t first, int count, Body body) {
  for (int done = 0; done < count;) {
    const int64_t row_left = layout.axes == 1 ? count : layout.sizes[0] - (first + done) % layout.sizes[0];
    const int end = row_left < count - done ? done + static_cast<int>(row_left) : count;
    for (int64_t offset = layout.offset(first + done); done < end; ++done, offset += layout.strides[0])
      body(done, offset);
  }
}

// The axes from the smallest stride to the largest, which visits a dense tensor's memory from start to end.
inline std::vector<int> memory_order(const Tensor& tensor) {
  std::vector<int> order(static_cast<size_t>(tensor.ndim()));
  std::iota(order.rbegin(), order.rend(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int one, int other) { return std::abs(tensor.stride(one)) < std::abs(tensor.stride(other)); });
  return order;
}

// Refuses two tensors whose spans of memory meet. Either may be absent.
inline void require_apart(const Tensor& one, const Tensor& other) {
  if (!one || !other || one.count() == 0 || other.count() == 0) return;
  const auto span_of = [](const Tensor& tensor) {
    const auto start = reinterpret_cast<intptr_t>(tensor.data());
    std::pair<intptr_t, intptr_t> span{start, start + size_of(tensor.type())};
    for (int axis = 0; axis < tensor.ndim(); ++axis) {
      const int64_t reach = (tensor.size(axis) - 1) * tensor.stride(axis) * size_of(tensor.type());
      (reach < 0 ? span.first : span.second) += reach;
    }
    return span;
  };
  const auto [one_begin, one_end] = span_of(one);
  const auto [other_begin, other_end] = span_of(other);
  require(one_end <= other_begin || other_end <= one_begin, one.name(), " must not share memory with ", other.name());
}

inline Layout layout_of(const Tensor& tensor, const std::vector<int>& order) {
  Layout layout;
  int axes = 0;
  for (const int axis : order) {
    if (tensor.size(axis) == 1) continue;
    if (axes > 0 && tensor.stride(axis) == layout.sizes[axes - 1] * layout.strides[axes - 1]) {
      layout.sizes[axes - 1] *= tensor.size(axis);
      continue;
    }
    require(axes < Layout::kMostAxes, tensor.name(), " has more than ", Layout::kMostAxes,
            " axes that cannot be merged; make it contiguous");
    layout.sizes[axes] = tensor.size(axis);
    layout.strides[axes++] = tensor.stride(axis);
  }
  layout.axes = std::max(axes, 1);
  return layout;
}

}  // namespace opsmith
