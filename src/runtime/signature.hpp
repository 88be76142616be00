// A function's signature, as abi.h spells it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "opsmith/abi.h"

namespace opsmith::runtime {

struct Parameter {
  std::string name;
  int32_t kind = OPSMITH_NONE;  // for a list, this and the two flags below describe its items
  bool written = false;
  bool optional = false;
  bool list = false;

  bool operator==(const Parameter&) const = default;
};

struct Signature {
  std::vector<Parameter> parameters;
  int32_t result = OPSMITH_NONE;
};

// Throws an Error that quotes the text and says what was expected where.
Signature parse_signature(std::string_view text);

// "a tensor", "an int" and so on, for a message.
const char* describe_kind(int32_t kind);

// As in Python, a bool will do for an int and either for a float. Any other value is left as it is.
inline OpsmithValue widen(OpsmithValue value, int32_t wanted) {
  if (value.kind != OPSMITH_BOOL && value.kind != OPSMITH_INT) return value;
  if (wanted == OPSMITH_INT) value.kind = OPSMITH_INT;
  if (wanted != OPSMITH_FLOAT) return value;
  return {.kind = OPSMITH_FLOAT, .count = 0, .as = {.real = static_cast<double>(value.as.integer)}};
}

}  // namespace opsmith::runtime
