#include "os/files.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/tree.hpp"

namespace opsmith {

namespace fs = std::filesystem;

std::string size_in_words(uintmax_t bytes) {
  constexpr uintmax_t kMiB = uintmax_t{1} << 20;
  return bytes % kMiB == 0 ? std::to_string(bytes / kMiB) + " MiB" : std::to_string(bytes) + " bytes";
}

void replace_file(const fs::path& file, std::string_view content) {
  const ScratchFolder scratch(file.parent_path());
  write_file(scratch.path() / "new", content);
  const std::error_code error = move_path(scratch.path() / "new", file);
  if (error) throw Error("cannot write " + to_utf8(file) + ": " + error.message());
}

ScratchFolder::~ScratchFolder() { static_cast<void>(remove_tree(path_)); }

}  // namespace opsmith
