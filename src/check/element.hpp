// Tensor elements of any type, each held as its bits. It shares no code with the ops, whose conversions it checks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "opsmith/abi.h"

namespace opsmith::check {

struct ElementType {
  const char* name = "";
  uint8_t code = 0;
  uint8_t bits = 0;
  int mantissa_bits = 0;

  bool is_float() const { return mantissa_bits > 0; }
  size_t bytes() const { return bits / 8U; }
};

inline constexpr auto kElementTypes = std::to_array<ElementType>({
    {"float32", OPSMITH_TYPE_FLOAT, 32, 23},
    {"float16", OPSMITH_TYPE_FLOAT, 16, 10},
    {"bfloat16", OPSMITH_TYPE_BFLOAT, 16, 7},
    {"float64", OPSMITH_TYPE_FLOAT, 64, 52},
    {"bool", OPSMITH_TYPE_BOOL, 8},
    {"uint8", OPSMITH_TYPE_UINT, 8},
    {"int8", OPSMITH_TYPE_INT, 8},
    {"int32", OPSMITH_TYPE_INT, 32},
    {"int64", OPSMITH_TYPE_INT, 64},
});

// Rounds to nearest even.
uint64_t float_bits(const ElementType& type, double value);
double float_value(const ElementType& type, uint64_t bits);

// Reads the low bits only.
int64_t integer_value(const ElementType& type, uint64_t bits);

// Equal, both NaN, or no further apart than tolerance * max(1, |wanted|).
bool is_close(double found, double wanted, double tolerance);

// The tolerance applies to floats only.
bool matches(const ElementType& type, uint64_t found, uint64_t wanted, double tolerance);

// An element that no tolerance makes equal to `wanted`: what an output holds before the call.
uint64_t unlike(const ElementType& type, uint64_t wanted);

std::string show(double value);
std::string show(const ElementType& type, uint64_t bits);

}  // namespace opsmith::check
