#include "build/folders.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/library.hpp"
#include "os/user_path.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

fs::path user_cache() {
  const std::string chosen = environment_variable("OPSMITH_CACHE");
  if (!chosen.empty()) return path_in_variable("OPSMITH_CACHE", chosen);
  const fs::path caches = user_cache_folder();
  return caches.empty() ? caches : caches / "opsmith";
}

fs::path source_root(const fs::path& package) {
  const fs::path pointer = package / "checkout.txt";
  if (!is_file(pointer)) return package;
  const std::string text = read_file(pointer);
  return path_from_utf8(text.substr(0, text.find_first_of("\r\n")));
}

}  // namespace

Folders find_folders() {
  const fs::path own_folder = own_binary().parent_path();
  for (const fs::path& package : {own_folder, own_folder.parent_path()}) {
    const fs::path root = source_root(package);
    if (is_file(root / "include" / "opsmith" / "abi.h")) {
      return {root / "include", root / "ops", package / "prebuilt", user_cache()};
    }
  }
  throw Error("opsmith's headers are not beside " + to_utf8(own_binary()) +
              "\n  fix: install opsmith again, and move its folder only as a whole");
}

}  // namespace opsmith
