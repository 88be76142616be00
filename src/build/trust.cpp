#include "build/trust.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/exposure.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

bool is_inside(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

// A packager adds to the package's cache by naming it in OPSMITH_CACHE, perhaps through a link.
bool is_the_packages(const Folders& folders, const fs::path& path) {
  std::error_code ignored;
  const fs::path cache = fs::weakly_canonical(folders.cache, ignored);
  return is_inside(path.lexically_normal(), folders.prebuilt.lexically_normal()) ||
         (!cache.empty() && cache == fs::weakly_canonical(folders.prebuilt, ignored));
}

}  // namespace

void require_trusted(const Folders& folders, const fs::path& path) {
  if (environment_variable("OPSMITH_TRUST_CACHE") == "1" || is_the_packages(folders, path)) return;
  const std::optional<Exposure> exposure = find_exposure(path);
  if (!exposure) return;
  throw Error("other users could put code in the cache " + to_utf8(folders.cache) + ", so it is not used\n  " +
              to_utf8(exposure->path) + ": " + exposure->reason + "\n  fix: " + exposure->fix +
              "\n  or set OPSMITH_CACHE to a folder of your own, or OPSMITH_TRUST_CACHE=1 if you trust those users");
}

std::optional<Entry> find_trusted_entry(const Folders& folders, const Slot& slot, const GpuTarget& target) {
  const int glibc = slot.foreign ? std::numeric_limits<int>::max() : glibc_minor();
  std::optional<Entry> entry = find_entry({folders.prebuilt, folders.cache}, slot, target, glibc);
  if (!entry) return entry;
  const fs::path folder = entry->library.parent_path();
  require_trusted(folders, folder);
  for (const fs::path& holder : {folder, folder / kOwnFolder}) {
    for (const fs::path& file : list_folder(holder)) require_trusted(folders, file);
  }
  return entry;
}

}  // namespace opsmith
