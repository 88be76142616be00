// A contiguous tensor whose elements are read and written as doubles.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "numbers.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith::kernels {

using Values = std::vector<double>;

inline constexpr Type kFloatTypes[] = {Type::kFloat32, Type::kFloat16, Type::kBfloat16};

// Around each vector's width, a tile, and the quantizers' window.
inline constexpr int64_t kLengths[] = {1, 3, 4, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 130, 1031};

FloatFormat format_of(Type type);

class Array {
 public:
  // All zero.
  Array(Type type, std::vector<int64_t> shape);
  // The values are rounded to the type.
  Array(Type type, std::vector<int64_t> shape, const Values& values);
  // Each seed gives its own values, from `low` to `high`.
  static Array random(Type type, std::vector<int64_t> shape, uint32_t seed, double low = -1, double high = 1);

  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  // Fails the test if the bytes just past the end were written.
  ~Array();

  Type type() const { return type_; }
  Values values() const;
  const OpsmithTensor* tensor() const { return &tensor_; }

 private:
  Type type_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  size_t size_;  // in bytes
  std::vector<uint8_t> bytes_;
  OpsmithTensor tensor_{};
};

// Each element is within `slack` of the expected one, beyond what rounding to its type costs.
testing::AssertionResult is_close(const Array& found, const Values& expected, double slack);

}  // namespace opsmith::kernels
