// The three floating-point storage types, and conversions that round to nearest even.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/host_device.hpp"
#include "common/mingw_fma.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith {

struct Float16 {
  uint16_t bits;
};

struct Bfloat16 {
  uint16_t bits;
};

template <class To, class From>
OPSMITH_INLINE To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

OPSMITH_INLINE float widen(float value) { return value; }

OPSMITH_INLINE float widen(Bfloat16 value) { return reinterpret_bits<float>(uint32_t{value.bits} << 16); }

OPSMITH_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  // Branch-free, so that loops over it vectorise, and without subnormal arithmetic, which is slow.
  const uint32_t shifted = (value.bits & 0x7fffU) << 13;
  const uint32_t subnormal = 0U - static_cast<uint32_t>(shifted < 0x00800000U);
  const uint32_t special = 0U - static_cast<uint32_t>(shifted >= 0x0f800000U);
  const uint32_t rebiased = shifted + (112U << 23) + (special & (112U << 23)) + (subnormal & (1U << 23));
  const float magnitude = reinterpret_bits<float>(rebiased) - reinterpret_bits<float>(subnormal & (113U << 23));
  return reinterpret_bits<float>(reinterpret_bits<uint32_t>(magnitude) | (value.bits & 0x8000U) << 16);
#endif
}

// On the CPU the address need not be aligned.
template <class Element>
OPSMITH_INLINE float widen_at(const Element* from) {
#ifdef __CUDA_ARCH__
  return widen(*from);
#else
  Element element;
  memcpy(&element, reinterpret_cast<const char*>(from), sizeof element);
  return widen(element);
#endif
}

template <class Element>
OPSMITH_INLINE Element round_to(float value);

template <>
OPSMITH_INLINE float round_to<float>(float value) {
  return value;
}

template <>
OPSMITH_INLINE Bfloat16 round_to<Bfloat16>(float value) {
  const auto bits = reinterpret_bits<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return {static_cast<uint16_t>(is_nan ? 0x7fc0U : (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16)};
}

template <>
OPSMITH_INLINE Float16 round_to<Float16>(float value) {
#ifdef __CUDA_ARCH__
  Float16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
#else
  const auto bits = reinterpret_bits<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t code = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  if (magnitude < 113U << 23) {
    // One half has a last place of 2^-24, as subnormals do, so the addition does the rounding.
    code = reinterpret_bits<uint32_t>(reinterpret_bits<float>(magnitude) + 0.5F) - (126U << 23);
  } else if (magnitude >= 143U << 23) {
    code = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  }
  return {static_cast<uint16_t>(code | (bits >> 16 & 0x8000U))};
#endif
}

constexpr bool is_float(Type type) {
  return type == Type::kFloat32 || type == Type::kFloat16 || type == Type::kBfloat16;
}

// Calls body(Element{}) for a type that passed is_float.
#if defined(__NVCC__) && defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class Body>
OPSMITH_INLINE decltype(auto) with_element(Type type, Body body) {
  if (type == Type::kFloat32) return body(float{});
  if (type == Type::kFloat16) return body(Float16{});
  return body(Bfloat16{});
}

inline bool is_aligned(const void* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % static_cast<uintptr_t>(bytes) == 0;
}

// An array of floats whose storage type is known at run time only.
struct Floats {
  void* data = nullptr;
  Type type = Type::kFloat32;

  OPSMITH_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  OPSMITH_INLINE Element* as() const {
    return static_cast<Element*>(data);
  }

  OPSMITH_INLINE Floats operator+(int64_t offset) const { return {as<char>() + offset * size_of(type), type}; }

  OPSMITH_INLINE float get(int64_t index) const {
    return with_element(type, [&](auto element) { return widen_at(as<decltype(element)>() + index); });
  }

  OPSMITH_INLINE void set(int64_t index, float value) const {
    with_element(type, [&](auto element) { as<decltype(element)>()[index] = round_to<decltype(element)>(value); });
  }

  // Whether `count` elements can be moved as one vector.
  bool aligned_to(int64_t count) const { return is_aligned(data, count * size_of(type)); }

  bool operator==(const Floats&) const = default;
};

inline void require_floats(const Tensor& tensor) {
  require(is_float(tensor.type()), tensor.name(), " must be float32, float16 or bfloat16, but is ",
          name_of(tensor.type()));
}

// A contiguous tensor of floats, or an absent one.
inline Floats floats_of(const Tensor& tensor) {
  if (!tensor) return {};
  require_floats(tensor);
  return {tensor.is_contiguous().data(), tensor.type()};
}

}  // namespace opsmith
