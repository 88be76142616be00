// What both back ends of `scale` share: its signature and its checks.
#pragma once

#include <cstdint>

#include "opsmith/op.hpp"

// "!" marks what the function writes. Autograd and torch.compile rely on it.
inline constexpr const char* kScaleSignature = "(Tensor x, Tensor! out, float factor)";

// A failed check reaches Python as a ValueError.
inline void check_scale(const opsmith::Tensor& x, const opsmith::Tensor& out) {
  x.has_type(opsmith::Type::kFloat32).is_contiguous();
  out.has_type(opsmith::Type::kFloat32).has_shape_of(x).is_contiguous();

  // Working in place is fine, but with a shift one thread would overwrite what another has yet to read.
  const auto from = reinterpret_cast<uintptr_t>(x.data());
  const auto to = reinterpret_cast<uintptr_t>(out.data());
  const auto bytes = static_cast<uintptr_t>(x.count()) * sizeof(float);
  opsmith::require(from == to || from + bytes <= to || to + bytes <= from,
                   "out overlaps a part of x; pass x itself, or separate memory");
}
