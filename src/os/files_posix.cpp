#include <fcntl.h>

#include <cstdlib>

#include "os/descriptor_posix.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

std::string read_file(const fs::path& file) {
  const std::string failure = "cannot read " + file.string();
  const Descriptor input(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  if (!input) throw_system_error(failure);
  std::string content;
  while (const ssize_t count = input.read_into(content)) {
    if (count < 0) throw_system_error(failure);
  }
  return content;
}

void write_file(const fs::path& file, std::string_view content, Durability durability) {
  const std::string failure = "cannot write " + file.string();
  const Descriptor output(open(file.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!output) throw_system_error(failure);
  while (!content.empty()) {
    const ssize_t count = write(output.number(), content.data(), content.size());
    if (count < 0 && errno != EINTR) throw_system_error(failure);
    if (count > 0) content.remove_prefix(static_cast<size_t>(count));
  }
  // EINVAL comes from file systems that have nothing to flush.
  if (durability == Durability::kOnDisk && fsync(output.number()) != 0 && errno != EINVAL) throw_system_error(failure);
}

ScratchFolder::ScratchFolder(const fs::path& parent) {
  const std::string failure = "cannot make a folder in " + parent.string();
  std::string name = (parent / kPrefix).string() + "XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw_system_error(failure);
  path_ = name;
}

std::vector<fs::path> temporary_folders() {
  const fs::path chosen = environment_variable("TMPDIR");
  std::error_code ignored;
  if (chosen.is_absolute() && fs::is_directory(chosen, ignored)) return {chosen, "/tmp"};
  return {"/tmp"};
}

}  // namespace opsmith
