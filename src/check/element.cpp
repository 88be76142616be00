#include "check/element.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>

namespace opsmith::check {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

uint64_t sign_bit(const ElementType& type) { return uint64_t{1} << (type.bits - 1); }
uint64_t implicit_one(const ElementType& type) { return uint64_t{1} << type.mantissa_bits; }
uint64_t infinity_bits(const ElementType& type) { return sign_bit(type) - implicit_one(type); }
int lowest_exponent(const ElementType& type) { return 2 - (1 << (type.bits - type.mantissa_bits - 2)); }

}  // namespace

uint64_t float_bits(const ElementType& type, double value) {
  if (std::isnan(value)) return sign_bit(type) - 1;
  const uint64_t sign = std::signbit(value) ? sign_bit(type) : 0;
  if (std::isinf(value)) return sign | infinity_bits(type);
  const int exponent = std::max(std::ilogb(value), lowest_exponent(type));
  const double significand = std::nearbyint(std::ldexp(std::abs(value), type.mantissa_bits - exponent));
  // The significand's leading one, and any carry from rounding, add to the exponent's field.
  const uint64_t field = static_cast<uint64_t>(exponent - lowest_exponent(type)) * implicit_one(type);
  return sign | std::min(field + static_cast<uint64_t>(significand), infinity_bits(type));
}

double float_value(const ElementType& type, uint64_t bits) {
  const double sign = (bits & sign_bit(type)) != 0 ? -1 : 1;
  const uint64_t magnitude = bits & (sign_bit(type) - 1);
  if (magnitude > infinity_bits(type)) return kNan;
  if (magnitude == infinity_bits(type)) return sign * std::numeric_limits<double>::infinity();
  const uint64_t doublings = std::max<uint64_t>(magnitude / implicit_one(type), 1) - 1;
  return sign * std::ldexp(static_cast<double>(magnitude - doublings * implicit_one(type)),
                           static_cast<int>(doublings) + lowest_exponent(type) - type.mantissa_bits);
}

int64_t integer_value(const ElementType& type, uint64_t bits) {
  const int unused = 64 - type.bits;
  if (type.code == OPSMITH_TYPE_INT) return static_cast<int64_t>(bits << unused) >> unused;
  return static_cast<int64_t>(bits << unused >> unused);
}

bool is_close(double found, double wanted, double tolerance) {
  if (!std::isfinite(found) || !std::isfinite(wanted)) {
    return found == wanted || (std::isnan(found) && std::isnan(wanted));
  }
  return std::abs(found - wanted) <= tolerance * std::max(1.0, std::abs(wanted));
}

bool matches(const ElementType& type, uint64_t found, uint64_t wanted, double tolerance) {
  if (type.is_float()) return is_close(float_value(type, found), float_value(type, wanted), tolerance);
  return integer_value(type, found) == integer_value(type, wanted);
}

uint64_t unlike(const ElementType& type, uint64_t wanted) {
  if (!type.is_float()) return wanted ^ 1U;
  // Not a NaN that arithmetic gives, so a message can tell an unwritten element from a computed one.
  return std::isnan(float_value(type, wanted)) ? 0 : float_bits(type, kNan) - 1;
}

std::string show(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.9g", value);
  return text.data();
}

std::string show(const ElementType& type, uint64_t bits) {
  return type.is_float() ? show(float_value(type, bits)) : std::to_string(integer_value(type, bits));
}

}  // namespace opsmith::check
