// A checked view of a tensor argument.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "opsmith/abi.h"
#include "opsmith/error.hpp"

namespace opsmith {

constexpr int type_id(int code, int bits) { return code << 8 | bits; }

// Any other DLPack type has a value here too, without a name.
enum class Type : int32_t {
  kBool = type_id(OPSMITH_TYPE_BOOL, 8),
  kUint8 = type_id(OPSMITH_TYPE_UINT, 8),
  kInt8 = type_id(OPSMITH_TYPE_INT, 8),
  kInt32 = type_id(OPSMITH_TYPE_INT, 32),
  kInt64 = type_id(OPSMITH_TYPE_INT, 64),
  kFloat16 = type_id(OPSMITH_TYPE_FLOAT, 16),
  kBfloat16 = type_id(OPSMITH_TYPE_BFLOAT, 16),
  kFloat32 = type_id(OPSMITH_TYPE_FLOAT, 32),
  kFloat64 = type_id(OPSMITH_TYPE_FLOAT, 64),
};

constexpr int64_t size_of(Type type) { return ((static_cast<int>(type) & 0xff) + 7) / 8; }

constexpr const char* name_of(Type type) {
  switch (type) {
    case Type::kBool: return "bool";
    case Type::kUint8: return "uint8";
    case Type::kInt8: return "int8";
    case Type::kInt32: return "int32";
    case Type::kInt64: return "int64";
    case Type::kFloat16: return "float16";
    case Type::kBfloat16: return "bfloat16";
    case Type::kFloat32: return "float32";
    case Type::kFloat64: return "float64";
  }
  return "another type";
}

// Stands for an axis of any size in Tensor::has_shape.
inline constexpr int64_t kAnySize = -1;

// Valid during the call only. By then its device and the alignment of its elements have been checked. The has_ and
// is_ checks throw an OpError that names the argument, and chain: x.has_type(Type::kFloat32).is_contiguous().
class Tensor {
 public:
  struct Name {
    char text[40];
  };

  // An optional argument that was None.
  Tensor() = default;
  Tensor(const OpsmithTensor* raw, const Name& name) : raw_(raw), name_(name) {}

  explicit operator bool() const { return raw_ != nullptr; }
  const char* name() const { return name_.text; }
  Type type() const { return static_cast<Type>(type_id(raw_->type.code, raw_->type.bits)); }
  int ndim() const { return raw_->ndim; }
  int64_t size(int axis) const { return raw_->shape[checked(axis)]; }
  int64_t stride(int axis) const { return raw_->strides[checked(axis)]; }

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < ndim(); ++axis) product *= raw_->shape[axis];
    return product;
  }

  // Null for an absent tensor.
  template <class Element = void>
  Element* data() const {
    if (raw_ == nullptr) return nullptr;
    return reinterpret_cast<Element*>(static_cast<char*>(raw_->data) + raw_->byte_offset);
  }

  bool contiguous() const {
    int64_t expected = 1;
    for (int axis = ndim() - 1; axis >= 0; --axis) {
      if (raw_->shape[axis] != 1 && raw_->strides[axis] != expected) return count() == 0;
      expected *= raw_->shape[axis];
    }
    return true;
  }

  const Tensor& has_type(Type expected) const {
    require(type() == expected, name(), " must be ", name_of(expected), ", but is ", name_of(type()));
    return *this;
  }

  const Tensor& has_shape(std::initializer_list<int64_t> expected) const {
    require(ndim() == static_cast<int>(expected.size()), name(), " must have ", expected.size(), " axes, but has ",
            ndim());
    int axis = 0;
    for (const int64_t wanted : expected) {
      require(wanted == kAnySize || size(axis) == wanted, "axis ", axis, " of ", name(), " must have size ", wanted,
              ", but has size ", size(axis));
      ++axis;
    }
    return *this;
  }

  const Tensor& has_shape_of(const Tensor& other) const {
    bool same = ndim() == other.ndim();
    for (int axis = 0; same && axis < ndim(); ++axis) same = size(axis) == other.size(axis);
    require(same, name(), " must have the shape of ", other.name());
    return *this;
  }

  const Tensor& is_contiguous() const {
    require(contiguous(), name(), " must be contiguous");
    return *this;
  }

 private:
  // A negative axis counts from the end.
  int checked(int axis) const {
    require(axis >= -ndim() && axis < ndim(), name(), " has ", ndim(), " axes, which is too few");
    return axis < 0 ? axis + ndim() : axis;
  }

  const OpsmithTensor* raw_ = nullptr;
  Name name_ = {};
};

}  // namespace opsmith
