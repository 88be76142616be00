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

// Refuses at once what is larger than `limit` bytes or is not a plain file, such as a pipe or a device.
std::string read_small_file(const std::filesystem::path& file, size_t limit);

// Makes the folder and its missing parents. Whatever the umask, no other user can write to them.
void make_folders(const std::filesystem::path& folder);

// Whatever the umask, no other user can write to a file that this makes.
enum class Durability { kBuffered, kOnDisk };
void write_file(const std::filesystem::path& file, std::string_view content,
                Durability durability = Durability::kBuffered);

// Readers see the old content or the new, never a part, and a failure leaves the old.
void replace_file(const std::filesystem::path& file, std::string_view content);

// A new folder that other users cannot change. It is removed with all that it holds.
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
