#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "os/descriptor_posix.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/tree.hpp"
#include "os/user_path.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// Stops soon after `limit` bytes.
std::string read_up_to(const Descriptor& input, size_t limit, const std::string& failure) {
  std::string content;
  if (struct stat facts = {}; fstat(input.number(), &facts) == 0 && S_ISREG(facts.st_mode)) {
    content.reserve(std::min(static_cast<size_t>(facts.st_size), limit));
  }
  while (content.size() <= limit) {
    const ssize_t count = input.read_into(content);
    if (count < 0) throw_system_error(failure);
    if (count == 0) break;
  }
  return content;
}

}  // namespace

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator item(folder, error), end; !error && item != end; item.increment(error)) {
    paths.push_back(item->path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::string read_file(const fs::path& file) {
  const std::string failure = "cannot read " + file.string();
  const Descriptor input(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  if (!input) throw_system_error(failure);
  return read_up_to(input, std::string::npos, failure);
}

std::string read_small_file(const fs::path& file, size_t limit) {
  const std::string failure = "cannot read " + file.string();
  // Opening a pipe would otherwise wait for a writer.
  const Descriptor input(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  struct stat facts = {};
  if (!input || fstat(input.number(), &facts) != 0) throw_system_error(failure);
  if (!S_ISREG(facts.st_mode)) throw Error(failure + ": it is a folder, a pipe or a device, not a plain file");
  std::string content = read_up_to(input, limit, failure);
  if (content.size() > limit) throw Error(failure + ": it is larger than " + size_in_words(limit));
  return content;
}

void make_folders(const fs::path& folder) {
  fs::path made;
  for (const fs::path& name : folder) {
    made /= name;
    if (mkdir(made.c_str(), 0755) == 0) continue;
    const int code = errno;
    std::error_code ignored;
    if (fs::is_directory(made, ignored)) continue;
    throw_system_error("cannot make the folder " + made.string(), code == EEXIST ? ENOTDIR : code);
  }
}

void write_file(const fs::path& file, std::string_view content, Durability durability) {
  const std::string failure = "cannot write " + file.string();
  const Descriptor output(open(file.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644));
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
  const fs::path chosen = expand_home(environment_variable("TMPDIR"));
  std::error_code ignored;
  if (chosen.is_absolute() && fs::is_directory(chosen, ignored)) return {chosen, "/tmp"};
  return {"/tmp"};
}

}  // namespace opsmith
