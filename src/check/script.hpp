// check.json: a few calls of an op, and what they must give. docs/checks.md describes the format.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "build/manifest.hpp"
#include "check/element.hpp"

namespace opsmith::check {

inline constexpr const char* kScriptName = "check.json";

struct TensorData {
  ElementType type;
  std::vector<int64_t> shape;
  std::vector<uint64_t> elements;
};

struct Argument {
  OpsmithValue value{};  // its kind, and the value of a bool or a number
  std::string text{};
  size_t source = 0;  // a tensor's place in Script::tensors, or the place of the call that returned a handle
  std::vector<Argument> items{};
};

struct Expectation {
  std::string argument;
  size_t tensor = 0;
  std::vector<uint64_t> elements;
};

struct Call {
  std::string function;
  std::optional<Backend> only_on;
  std::map<std::string, Argument> arguments;
  std::vector<Expectation> expectations;
  OpsmithValue returns{};  // of no kind if any result will do
  double tolerance = 0;
};

struct Script {
  std::vector<TensorData> tensors;
  std::vector<Call> calls;
};

// Throws Error, naming the file and the key, for any mistake.
Script read_script(const std::filesystem::path& file);

}  // namespace opsmith::check
