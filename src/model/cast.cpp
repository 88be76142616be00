// Only finite values need to come out right, so each conversion is a few operations with no branch, and vectorises.
#include "model/cast.hpp"

#include <bit>
#include <cstring>

namespace opsmith::model {
namespace {

// A format converts its bits to and from those of a float32. kInfinity is the least float32 that rounds to infinity.
struct Single {
  using Bits = uint32_t;
  static constexpr Bits kExponent = 0x7f800000;
  static constexpr int32_t kInfinity = 0x7f800000;
  static uint32_t widen(Bits bits) { return bits; }
  static Bits narrow(uint32_t wide) { return wide; }
};

struct Brain {
  using Bits = uint16_t;
  static constexpr Bits kExponent = 0x7f80;
  static constexpr int32_t kInfinity = 0x7f7f8000;
  static uint32_t widen(Bits bits) { return uint32_t{bits} << 16; }
  static Bits narrow(uint32_t wide) { return static_cast<Bits>((wide + 0x7fff + (wide >> 16 & 1)) >> 16); }
};

struct Half {
  using Bits = uint16_t;
  static constexpr Bits kExponent = 0x7c00;
  static constexpr int32_t kInfinity = 0x477ff000;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kLeastNormal = (127 - 14) << 23;

  static uint32_t choose(bool condition, uint32_t one, uint32_t other) {
    return other ^ ((one ^ other) & (0 - static_cast<uint32_t>(condition)));
  }

  // A subnormal counts units of 2^-24.
  static uint32_t widen(Bits bits) {
    const int32_t magnitude = bits & 0x7fff;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) + kRebias;
    return (bits & 0x8000U) << 16 | choose(magnitude < 0x400, subnormal, normal);
  }

  // The last place of 0.5 is that unit, so adding it rounds a subnormal and leaves it in the low bits.
  static Bits narrow(uint32_t wide) {
    const uint32_t magnitude = wide & 0x7fffffff;
    const auto subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F);
    const uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return static_cast<Bits>((wide >> 16 & 0x8000) | choose(magnitude < kLeastNormal, subnormal, normal));
  }
};

template <class From, class To>
bool cast_as(const std::byte* from, std::byte* to, int64_t count) {
  uint32_t faults = 0;
  for (int64_t index = 0; index < count; ++index) {
    typename From::Bits given;
    std::memcpy(&given, from + index * sizeof given, sizeof given);
    const uint32_t wide = From::widen(given);
    faults |= static_cast<uint32_t>((given & From::kExponent) == From::kExponent) |
              static_cast<uint32_t>(static_cast<int32_t>(wide & 0x7fffffff) >= To::kInfinity);
    const typename To::Bits result = To::narrow(wide);
    std::memcpy(to + index * sizeof result, &result, sizeof result);
  }
  return faults == 0;
}

template <class Body>
bool with_format(Type type, Body body) {
  if (type == Type::kFloat32) return body(Single{});
  return type == Type::kFloat16 ? body(Half{}) : body(Brain{});
}

}  // namespace

std::optional<Type> float_type_named(std::string_view name) {
  for (const Type type : {Type::kFloat32, Type::kFloat16, Type::kBfloat16}) {
    if (name == name_of(type)) return type;
  }
  return std::nullopt;
}

bool cast(const std::byte* from, Type from_type, std::byte* to, Type to_type, int64_t count) {
  return with_format(from_type, [&]<class From>(From) {
    return with_format(to_type, [&]<class To>(To) { return cast_as<From, To>(from, to, count); });
  });
}

}  // namespace opsmith::model
