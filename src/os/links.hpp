// Second names for files and folders.
#pragma once

#include <filesystem>

namespace opsmith {

// A relative `target` is taken from the link's own folder, and must exist already. Throws Error.
void make_link(const std::filesystem::path& target, const std::filesystem::path& link);

}  // namespace opsmith
