#include "resolve/deepspeed_names.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <span>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith {
namespace {

constexpr auto kOptimizerNames =
    std::to_array<std::string_view>({"cpu_adam", "fused_adam", "cpu_lion", "fused_lion", "cpu_adagrad", "fused_lamb"});
// The switch of async_io is DS_BUILD_AIO.
constexpr auto kAsyncIoNames = std::to_array<std::string_view>({"aio", "pin_memory", "utils"});
constexpr auto kFastGenNames =
    std::to_array<std::string_view>({"inference_core_ops", "ragged_device_ops", "ragged_ops", "cutlass_ops"});

// It is a suffix for DeepSpeed's version, not a switch.
constexpr std::string_view kVersionVariable = "DS_BUILD_STRING";

bool is_among(const std::string& name, std::span<const std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

std::string name_in(const std::string& variable) {
  std::string name = variable.substr(kSwitchPrefix.size());
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name;
}

bool is_on(const std::string& variable, const std::string& value) {
  if (value == "0" || value == "1") return value == "1";
  throw Error(variable + " is \"" + value + "\", but must be 0 or 1\n  fix: set it to one of them, or unset it");
}

}  // namespace

std::string own_op_name(const std::string& name) {
  if (is_among(name, kAsyncIoNames)) return "async_io";
  if (is_among(name, kFastGenNames)) return "transformer_inference";
  return is_among(name, kOptimizerNames) ? "optimizer" : name;
}

OpSelection select_ops(const std::vector<std::string>& ops, const std::map<std::string, std::string>& switches) {
  OpSelection selection;
  std::optional<bool> all;
  std::map<std::string, bool> wanted;
  std::string added;
  bool asks_for_some = false;
  for (const auto& [variable, value] : switches) {
    if (value.empty() || variable == kVersionVariable) continue;
    const bool on = is_on(variable, value);
    const std::string name = name_in(variable);
    const std::string op = own_op_name(name);
    if (op == "ops") {
      all = on;
      continue;
    }
    asks_for_some = asks_for_some || on;
    // DeepSpeed's build for Windows needs FastGen's switches at 0, and our op serves more than FastGen.
    if (!is_among(name, kFastGenNames)) {
      wanted[op] = wanted[op] || on;
    } else if (on) {
      added = op;
    }
    if (std::find(ops.begin(), ops.end(), op) == ops.end()) {
      selection.notes.emplace_back(variable).append(" is for ").append(op).append(", which opsmith does not have");
    }
  }

  std::vector<std::string> left_out;
  for (const std::string& op : ops) {
    const bool builds = wanted.contains(op) ? wanted[op] : op == added || all.value_or(!asks_for_some);
    (builds ? selection.ops : left_out).push_back(op);
  }
  if (!left_out.empty()) selection.notes.push_back("the DS_BUILD_ variables leave out " + join(left_out, ", "));
  return selection;
}

}  // namespace opsmith
