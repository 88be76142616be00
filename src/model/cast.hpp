// Between float32, float16 and bfloat16, rounding to nearest even as torch does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "opsmith/tensor.hpp"

namespace opsmith::model {

// "float32", "float16" or "bfloat16".
std::optional<Type> float_type_named(std::string_view name);

// The arrays are apart, and may start at any byte. Returns false, leaving `to` undefined, if a value is NaN, infinite
// or too large for its new type.
[[nodiscard]] bool cast(const std::byte* from, Type from_type, std::byte* to, Type to_type, int64_t count);

}  // namespace opsmith::model
