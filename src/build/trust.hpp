// Loading a library runs it, so whoever can write to a cache can run code as its user.
#pragma once

#include <filesystem>
#include <optional>

#include "build/cache.hpp"
#include "build/folders.hpp"

namespace opsmith {

// Throws Error, with the fix, if another user could change `path`. OPSMITH_TRUST_CACHE=1 waives that, and the package's
// own cache is as trusted as the package.
void require_trusted(const Folders& folders, const std::filesystem::path& path);

// As find_entry, in the package and then the user's cache. Throws Error if the entry is not to be trusted.
std::optional<Entry> find_trusted_entry(const Folders& folders, const Slot& slot, const GpuTarget& target);

}  // namespace opsmith
