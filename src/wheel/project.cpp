#include "wheel/project.hpp"

#include <algorithm>
#include <cctype>
#include <optional>
#include <set>

#include "base/text.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

std::string text_of(const fs::path& file) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  const std::string text = read_if_there(file);
  return text.starts_with(kByteOrderMark) ? text.substr(kByteOrderMark.size()) : text;
}

// The strings of the TOML array whose items start `text`.
std::vector<std::string> array_items(std::string_view text) {
  std::vector<std::string> items;
  for (size_t at = 0; at < text.size() && text[at] != ']'; ++at) {
    if (text[at] == '#') at = std::min(text.find('\n', at), text.size() - 1);
    const char quote = text[at];
    if (quote != '"' && quote != '\'') continue;
    std::string& item = items.emplace_back();
    for (++at; at < text.size() && text[at] != quote; ++at) {
      if (quote == '"' && text[at] == '\\' && at + 1 < text.size()) ++at;
      item += text[at];
    }
  }
  return items;
}

std::optional<std::vector<std::string>> build_requirements(std::string_view pyproject) {
  std::string table;
  for (size_t at = 0; at < pyproject.size();) {
    const size_t end = std::min(pyproject.find('\n', at), pyproject.size());
    const std::string line = join(split(pyproject.substr(at, end - at), " \t\r\"'"), "");
    if (line.starts_with('[')) table = line.substr(1, line.find(']') - 1) + ".";
    if ((table + line).starts_with("build-system.requires=[")) {
      return array_items(pyproject.substr(pyproject.find('[', at) + 1));
    }
    at = end + 1;
  }
  return std::nullopt;
}

// "from a import b" gives both "a" and "a.b", since b may be a module. A relative import keeps its dots.
std::vector<std::string> imported_modules(std::string_view source) {
  std::vector<std::string> modules;
  for (const std::string& line : split(source, "\r\n")) {
    for (const std::string& statement : split(line.substr(0, line.find('#')), ";:")) {
      const std::vector<std::string> words = split(statement, " \t,()");
      const bool from = words.size() > 2 && words[0] == "from" && words[2] == "import";
      if (!from && (words.empty() || words[0] != "import")) continue;
      if (from) modules.push_back(words[1]);
      const std::string package = from ? words[1] + (words[1].ends_with('.') ? "" : ".") : "";
      for (size_t index = from ? 3 : 1; index < words.size(); ++index) {
        if (words[index] != "as" && words[index - 1] != "as") modules.push_back(package + words[index]);
      }
    }
  }
  return modules;
}

// Follows setup.py's imports through the project's own modules.
bool setup_imports_torch(const fs::path& root) {
  std::vector<fs::path> unread = {root / "setup.py"};
  std::set<fs::path> seen;
  while (!unread.empty()) {
    const fs::path file = unread.back();
    unread.pop_back();
    for (const std::string& module : imported_modules(text_of(file))) {
      if (module == "torch" || module.starts_with("torch.")) return true;
      fs::path place = module.starts_with('.') ? file : root;
      for (size_t dot = 0; dot < module.size() && module[dot] == '.'; ++dot) place = place.parent_path();
      for (const std::string& part : split(module, "./\\")) {
        place /= path_from_utf8(part);
        for (const fs::path& own : {place / "__init__.py", fs::path(place) += ".py"}) {
          if (is_file(own) && seen.insert(own).second) unread.push_back(own);
        }
      }
    }
  }
  return false;
}

bool cmake_needs_torch(const fs::path& root) {
  const std::vector<std::string> lines = split(lower_case(text_of(root / "CMakeLists.txt")), "\r\n");
  return std::any_of(lines.begin(), lines.end(), [](const std::string& line) {
    const std::vector<std::string> words = split(line, " \t()");
    return words.size() > 1 && words[0] == "find_package" && words[1] == "torch";
  });
}

bool has_cuda_sources(const fs::path& root) {
  std::error_code error;
  fs::recursive_directory_iterator item(root, fs::directory_options::skip_permission_denied, error);
  for (; !error && item != fs::recursive_directory_iterator(); item.increment(error)) {
    const fs::path& path = item->path();
    if (path.extension() == ".cu") return true;
    if (to_utf8(path.filename()).starts_with('.') || path.filename() == "site-packages") {
      item.disable_recursion_pending();
    }
  }
  return false;
}

}  // namespace

bool is_python_project(const fs::path& folder) {
  return is_file(folder / "setup.py") || is_file(folder / "pyproject.toml");
}

Project read_project(const fs::path& folder) {
  Project project{.folder = folder, .has_cuda_sources = has_cuda_sources(folder)};
  project.build_tools =
      build_requirements(text_of(folder / "pyproject.toml")).value_or(std::vector<std::string>{"setuptools", "wheel"});
  const auto is_torch = [](const std::string& requirement) { return distribution_name(requirement) == "torch"; };
  project.requires_torch = std::any_of(project.build_tools.begin(), project.build_tools.end(), [&](const auto& tool) {
    return is_torch(tool) && tool.find(';') == std::string::npos;
  });
  project.builds_against_torch =
      std::erase_if(project.build_tools, is_torch) > 0 || setup_imports_torch(folder) || cmake_needs_torch(folder);
  return project;
}

std::string distribution_name(std::string_view requirement) {
  const std::vector<std::string> words = split(requirement, " \t[(<>=!~;@");
  return words.empty() ? "" : join(split(lower_case(words[0]), "-_."), "-");
}

}  // namespace opsmith
