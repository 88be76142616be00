// Small checkpoints, and the damage that the fuzz tests do to them.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "os/environment.hpp"
#include "support.hpp"

namespace opsmith::model {

using Json = nlohmann::json;

inline std::string safetensors_file(const std::string& header, size_t data_bytes) {
  std::string file;
  for (int shift = 0; shift < 64; shift += 8) file += static_cast<char>(uint64_t{header.size()} >> shift);
  return file + header + std::string(data_bytes, '\0');
}

// Zeros in float32, from an object that gives each name's shape.
inline std::string safetensors_of(const Json& shapes) {
  Json header = Json::object();
  size_t end = 0;
  for (const auto& [name, shape] : shapes.items()) {
    size_t bytes = sizeof(float);
    for (const size_t size : shape) bytes *= size;
    header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {end, end + bytes}}};
    end += bytes;
  }
  return safetensors_file(header.dump(), end);
}

// OPSMITH_FUZZ_ROUNDS makes a run longer.
inline int fuzz_rounds() { return parse_count(environment_variable("OPSMITH_FUZZ_ROUNDS")).value_or(300); }

// Changes a few values of the JSON, and sometimes a few bytes of its text.
inline std::string mutated(const Json& original, std::mt19937& random) {
  static const Json odd_values = Json::parse(R"([null, true, false, 0, -1, 1, 2, 3, 8, 0.5, -0.0, 1e-300, 1e300, 1e39,
    4096, 1073741824, 2147483648, 4294967296, 72057594037927936, 9223372036854775807, 9223372036854775808,
    18446744073709551615, -9223372036854775808, "", "\u0000", "\u001b[2J", "F4", "F64", "gpt2", "qwen3", "mistral",
    "mixtral", "gemma3", "phi3", "yarn", "dynamic", "longrope", "llama3", "sliding_attention", [], [[]], [0], [1, 2], {}, {"a": 1}])");
  const auto pick = [&](Json& parent) { return std::next(parent.begin(), static_cast<int>(random() % parent.size())); };
  Json value = original;
  for (auto edits = random() % 4; edits > 0; --edits) {
    Json* place = &value;
    while (place->is_structured() && !place->empty() && random() % 8 != 0) place = &*pick(*place);
    if (place->is_structured() && !place->empty() && random() % 2 == 0) {
      place->erase(pick(*place));
    } else {
      *place = odd_values[random() % odd_values.size()];
    }
  }
  std::string text = value.dump();
  while (!text.empty() && random() % 4 == 0) {
    const std::vector<std::string> pieces = {"",
                                             "NaN",
                                             "-Infinity",
                                             "\"",
                                             "\\",
                                             std::string(1, static_cast<char>(random())),
                                             text.substr(random() % text.size(), 24)};
    const size_t at = random() % text.size();
    text.replace(at, random() % 3, pieces[random() % pieces.size()]);
  }
  return text;
}

}  // namespace opsmith::model
