#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "probe/platform.hpp"
#include "resolve/architecture_list.hpp"

namespace opsmith::cli {

// The command line is wrong, as opposed to the work having failed.
class UsageError : public Error {
 public:
  using Error::Error;
};

struct Option {
  std::string_view name;  // with its dashes
  bool takes_value = false;
};

// One command's words: "--name value", "--name=value", "--switch" and operands, which are all that follows "--".
class Arguments {
 public:
  // Throws UsageError for an unknown, repeated or incomplete option.
  Arguments(const std::vector<std::string>& words, const std::vector<Option>& options);

  const std::vector<std::string>& operands() const { return operands_; }
  bool has(const std::string& option) const { return values_.contains(option); }
  std::optional<std::string> value(const std::string& option) const;

 private:
  std::vector<std::string> operands_;
  std::map<std::string, std::string> values_;
};

// The value of --arch, or an empty list without it. Throws UsageError.
ArchitectureList read_architectures(const Arguments& arguments);

// The value of --target, or this machine without it. Throws UsageError.
Platform read_target(const Arguments& arguments);

}  // namespace opsmith::cli
