// Checks of the tensors that a function reads and writes.
#pragma once

#include <cstdint>

#include "common/floats.hpp"

namespace opsmith::inference {

// Null for an absent tensor.
template <class Element>
Element* elements_of(const Tensor& tensor, Type type, std::initializer_list<int64_t> shape) {
  return tensor ? tensor.has_type(type).has_shape(shape).is_contiguous().data<Element>() : nullptr;
}

inline bool are_apart(const Tensor& tensor, const void* memory, int64_t bytes) {
  const auto own = reinterpret_cast<uintptr_t>(tensor.data());
  const auto other = reinterpret_cast<uintptr_t>(memory);
  return own + static_cast<uintptr_t>(tensor.count() * size_of(tensor.type())) <= other ||
         other + static_cast<uintptr_t>(bytes) <= own;
}

inline void require_apart(const Tensor& written, const Tensor& read) {
  require(are_apart(written, read.data(), read.count() * size_of(read.type())), written.name(), " must not overlap ",
          read.name());
}

inline float* workspace_of(const Tensor& workspace, int64_t needed) {
  auto* floats = workspace.has_type(Type::kFloat32).is_contiguous().data<float>();
  require(workspace.count() >= needed, "workspace must hold ", needed, " floats, but holds ", workspace.count());
  require(is_aligned(floats, 16), "workspace must be aligned to 16 bytes");
  return floats;
}

}  // namespace opsmith::inference
