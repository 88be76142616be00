// Memory described as a tensor, to pass to an op.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>

#include "opsmith/abi.h"
#include "opsmith/tensor.hpp"

namespace opsmith::engine {

class TensorArgument {
 public:
  // None.
  TensorArgument() = default;

  // Contiguous, unless there are strides.
  TensorArgument(OpsmithDevice device, const void* data, Type type, std::initializer_list<int64_t> shape,
                 std::initializer_list<int64_t> strides = {}) {
    std::ranges::copy(shape, shape_.begin());
    int64_t stride = 1;
    for (size_t axis = shape.size(); axis-- > 0; stride *= shape_[axis]) strides_[axis] = stride;
    std::ranges::copy(strides, strides_.begin());
    const auto id = static_cast<int32_t>(type);
    tensor_ = {const_cast<void*>(data),
               device,
               static_cast<int32_t>(shape.size()),
               {static_cast<uint8_t>(id >> 8), static_cast<uint8_t>(id), 1},
               shape_.data(),
               strides_.data(),
               0};
  }

  // It points into itself.
  TensorArgument(const TensorArgument&) = delete;
  TensorArgument& operator=(const TensorArgument&) = delete;

  // Valid while this lives.
  OpsmithValue value() const {
    return tensor_.ndim == 0 ? OpsmithValue{} : OpsmithValue{OPSMITH_TENSOR, 0, {.tensor = &tensor_}};
  }

 private:
  static constexpr size_t kMaxAxes = 6;

  std::array<int64_t, kMaxAxes> shape_{};
  std::array<int64_t, kMaxAxes> strides_{};
  OpsmithTensor tensor_{};
};

}  // namespace opsmith::engine
