#include "probe/windows_names.hpp"

#include "base/text.hpp"
#include "os/environment.hpp"

namespace opsmith {

std::string program_name(const std::string& stem, const Platform& platform) {
  return platform.system == "windows" ? stem + ".exe" : stem;
}

std::map<std::string, std::string> inherited_variables(const Platform& platform) {
  std::map<std::string, std::string> variables;
  for (const auto& [name, value] : variables_starting_with("")) {
    variables[platform.system == "windows" ? upper_case(name) : name] = value;
  }
  return variables;
}

std::string value_of(const std::map<std::string, std::string>& variables, const std::string& name) {
  const auto found = variables.find(name);
  return found == variables.end() ? "" : found->second;
}

}  // namespace opsmith
