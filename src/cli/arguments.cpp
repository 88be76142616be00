#include "cli/arguments.hpp"

#include <algorithm>

#include "resolve/target.hpp"

namespace opsmith::cli {

Arguments::Arguments(const std::vector<std::string>& words, const std::vector<Option>& options) {
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--") {
      operands_.insert(operands_.end(), word + 1, words.end());
      return;
    }
    if (!word->starts_with('-') || *word == "-") {
      operands_.push_back(*word);
      continue;
    }
    const size_t equals = word->find('=');
    const std::string name = word->substr(0, equals);
    const auto option =
        std::find_if(options.begin(), options.end(), [&](const Option& known) { return known.name == name; });
    if (option == options.end()) throw UsageError("there is no option " + name);
    if (has(name)) throw UsageError(name + " is given twice");

    std::string& value = values_[name];
    if (equals != std::string::npos) {
      if (!option->takes_value) throw UsageError(name + " takes no value");
      value = word->substr(equals + 1);
    } else if (option->takes_value) {
      if (++word == words.end()) throw UsageError(name + " needs a value");
      value = *word;
    }
  }
}

std::optional<std::string> Arguments::value(const std::string& option) const {
  const auto found = values_.find(option);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

ArchitectureList read_architectures(const Arguments& arguments) {
  ArchitectureList list;
  try {
    list = parse_architecture_list(arguments.value("--arch").value_or(""));
  } catch (const Error& error) {
    throw UsageError(std::string("--arch: ") + error.what());
  }
  if (arguments.has("--arch") && list.empty()) throw UsageError("--arch names no architecture");
  return list;
}

Platform read_target(const Arguments& arguments) try {
  return parse_target(arguments.value("--target").value_or("native"));
} catch (const Error& error) {
  throw UsageError(std::string("--target: ") + error.what());
}

}  // namespace opsmith::cli
