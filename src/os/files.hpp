// Whole files and temporary folders. Failures throw Error with the path and the system's reason.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

// False too when the path cannot be looked at.
bool is_file(const std::filesystem::path& path);

// What the folder holds, sorted. Empty if it is missing or unreadable.
std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

std::string read_file(const std::filesystem::path& file);

enum class Durability { kBuffered, kOnDisk };
void write_file(const std::filesystem::path& file, std::string_view content,
                Durability durability = Durability::kBuffered);

// A new folder that only this user can enter. It is removed with all that it holds.
class ScratchFolder {
 public:
  static constexpr std::string_view kPrefix = "opsmith-scratch-";

  explicit ScratchFolder(const std::filesystem::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// The places for temporary files, the user's choice first.
std::vector<std::filesystem::path> temporary_folders();

}  // namespace opsmith
