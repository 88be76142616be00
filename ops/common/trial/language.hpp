// The parts of C++20 and its library that the bundled ops lean on. Old or mismatched tools fail here.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <variant>
#include <vector>

#include "opsmith/op.hpp"

namespace opsmith {

inline int64_t use_the_library(const Tensor& x) {
  const std::span values(x.data<float>(), static_cast<size_t>(x.count()));
  const auto copy = std::make_unique<std::vector<float>>(values.begin(), values.end());
  return std::bit_cast<int32_t>(std::sqrt(copy->at(0)));
}

}  // namespace opsmith
