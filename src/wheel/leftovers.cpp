#include "wheel/leftovers.hpp"

#include "base/text.hpp"
#include "wheel/build_files.hpp"
#include "wheel/inspect.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

std::set<fs::path> packable_files(const fs::path& project) {
  std::set<fs::path> files;
  for (const fs::path& file : own_files(project)) {
    const std::string name = join(split(to_utf8(file.lexically_relative(project)), "/\\"), "/");
    const bool is_staged =
        name.starts_with("build/lib/") || name.starts_with("build/lib.") || name.starts_with("build/bdist.");
    if (is_staged || is_library(file)) files.insert(file);
  }
  return files;
}

}  // namespace

Leftovers::Leftovers(fs::path project) : project_(std::move(project)), before_(packable_files(project_)) {}

Leftovers::~Leftovers() {
  for (const fs::path& file : packable_files(project_)) {
    std::error_code ignored;
    if (!before_.contains(file)) fs::remove(file, ignored);
  }
}

}  // namespace opsmith
