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

}  // namespace opsmith::runtime
