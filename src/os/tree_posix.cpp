#include "os/tree.hpp"

namespace opsmith {

namespace fs = std::filesystem;

std::error_code move_path(const fs::path& from, const fs::path& to) {
  std::error_code fault;
  fs::rename(from, to, fault);
  return fault;
}

std::error_code remove_tree(const fs::path& path) {
  std::error_code fault;
  fs::remove_all(path, fault);
  return fault;
}

std::optional<uintmax_t> size_of_file(const fs::path& file) {
  std::error_code fault;
  const uintmax_t size = fs::file_size(file, fault);
  return fault ? std::nullopt : std::optional(size);
}

}  // namespace opsmith
