#include "os/user_path.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "os/environment.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

struct Start {
  Start() {
    std::error_code ignored;
    folder = fs::current_path(ignored);
  }

  fs::path folder;
  std::map<std::string, std::string> variables = variables_starting_with("");
};

const Start at_start;  // NOLINT(bugprone-throwing-static-initialization): only for lack of memory

}  // namespace

std::string expand_home(const std::string& text) {
  if (!text.starts_with('~')) return text;
  const size_t end = std::min(text.find_first_of(fs::path::preferred_separator == '/' ? "/" : "/\\"), text.size());
  const fs::path home = home_folder(text.substr(1, end - 1));
  return home.empty() ? text : to_utf8(home) + text.substr(end);
}

fs::path user_path(const std::string& text) {
  return text.empty() ? fs::path() : fs::absolute(path_from_utf8(expand_home(text)));
}

fs::path path_in_variable(const std::string& variable, const std::string& text) {
  const auto first = at_start.variables.find(variable);
  const bool is_inherited =
      first != at_start.variables.end() && first->second == environment_variable(variable.c_str());
  const fs::path path = path_from_utf8(expand_home(text));
  return fs::absolute(is_inherited ? at_start.folder / path : path);
}

const fs::path& starting_folder() { return at_start.folder; }

}  // namespace opsmith
