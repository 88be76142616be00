#include "os/files.hpp"

#include <algorithm>

#include "os/error.hpp"
#include "os/text.hpp"

namespace opsmith {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator item(folder, error), end; !error && item != end; item.increment(error)) {
    paths.push_back(item->path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

void replace_file(const fs::path& file, std::string_view content) {
  const ScratchFolder scratch(file.parent_path());
  write_file(scratch.path() / "new", content);
  std::error_code error;
  fs::rename(scratch.path() / "new", file, error);
  if (error) throw Error("cannot write " + to_utf8(file) + ": " + error.message());
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace opsmith
