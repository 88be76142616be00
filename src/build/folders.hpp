// Where the builder finds its own files, and where it keeps what it builds.
#pragma once

#include <filesystem>
#include <vector>

namespace opsmith {

struct Folders {
  std::filesystem::path include;   // holds opsmith/op.hpp
  std::filesystem::path ops;       // holds common/ and the bundled ops
  std::filesystem::path prebuilt;  // the cache that was filled when the package was made
  std::filesystem::path cache;     // the user's; empty if there is no place for one
  std::vector<std::filesystem::path>
      site_folders{};  // Python's, where pip may have put a toolkit; the caller's to fill
};

// Finds the package from where this code is: the bridge lies in its folder and the program one below. A developer's
// build has no copy of include/ and ops/, but a file "checkout.txt" that names the checkout.
Folders find_folders();

}  // namespace opsmith
