// Moving and removing files and folders. Unlike std::filesystem's, these take long paths on Windows, and allow for what
// is in use there.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>

namespace opsmith {

// In one step. A file takes the place of one of that name; a folder does not replace one that holds anything.
std::error_code move_path(const std::filesystem::path& from, const std::filesystem::path& to);

// Removes a file, or a folder with all that it holds; of a link, only the link. A missing path is no fault. Windows
// cannot remove a loaded library: then the rest goes, and the fault is one that is_in_use knows.
std::error_code remove_tree(const std::filesystem::path& path);

inline bool is_in_use(const std::error_code& fault) { return fault == std::errc::device_or_resource_busy; }

// In bytes. Nothing unless it is a plain file.
std::optional<uintmax_t> size_of_file(const std::filesystem::path& file);

// "4 MiB", or "100 bytes" if it is no whole number of those.
std::string size_in_words(uintmax_t bytes);

}  // namespace opsmith
