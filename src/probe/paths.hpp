// Questions about paths that cannot fail, since any path that the probe meets may be broken.
#pragma once

#include <filesystem>
#include <string>

#include "base/text.hpp"

namespace opsmith {

inline std::string file_name(const std::filesystem::path& path) { return to_utf8(path.filename()); }

inline bool is_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

inline bool same_file(const std::filesystem::path& one, const std::filesystem::path& other) {
  std::error_code ignored;
  return std::filesystem::equivalent(one, other, ignored);
}

// With links followed; the path as it is if it leads nowhere.
inline std::filesystem::path real_path(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(path, error);
  return error ? path : real;
}

}  // namespace opsmith
