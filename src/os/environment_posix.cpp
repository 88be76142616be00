#include <pwd.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/text.hpp"
#include "os/cgroup.hpp"
#include "os/environment.hpp"
#include "os/user_path.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

bool is_program(const fs::path& file) {
  std::error_code ignored;
  return fs::is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0;
}

int cores_in_affinity() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  const long online = sysconf(_SC_NPROCESSORS_ONLN);
  return online > 0 ? static_cast<int>(online) : 1;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool has_variable(const char* name) { return std::getenv(name) != nullptr; }

std::map<std::string, std::string> variables_starting_with(std::string_view prefix) {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (text.starts_with(prefix) && equals != std::string_view::npos) {
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return variables;
}

std::vector<fs::path> search_path() {
  const std::vector<std::string> folders = split(environment_variable("PATH"), ":");
  return {folders.begin(), folders.end()};
}

std::optional<fs::path> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return is_program(expand_home(name)) ? std::optional(user_path(name)) : std::nullopt;
  }
  for (const fs::path& folder : search_path()) {
    if (const fs::path file = folder / name; is_program(file)) return fs::absolute(file);
  }
  return std::nullopt;
}

fs::path home_folder(const std::string& user) {
  if (std::string home = environment_variable("HOME"); user.empty() && !home.empty()) return home;
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  if (user.empty()) {
    getpwuid_r(getuid(), &account, buffer.data(), buffer.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &account, buffer.data(), buffer.size(), &found);
  }
  return found == nullptr ? "" : account.pw_dir;
}

fs::path user_cache_folder() {
  if (fs::path folder = expand_home(environment_variable("XDG_CACHE_HOME")); folder.is_absolute()) return folder;
  const fs::path home = home_folder();
  return home.empty() ? home : home / ".cache";
}

int usable_cores() {
  const int cores = cores_in_affinity();
  return std::min(cores, quota_in_cores("/").value_or(cores));
}

std::optional<uint64_t> total_memory() { return capped_memory("/").total; }

std::optional<uint64_t> free_memory() { return capped_memory("/").free; }

std::string kernel_release() {
  utsname names{};
  return uname(&names) == 0 ? names.release : "";
}

int glibc_minor() {
  std::array<char, 64> version{};
  confstr(_CS_GNU_LIBC_VERSION, version.data(), version.size());
  const auto parts = split(version.data(), ".");
  return parts.size() < 2 ? 0 : parse_count(parts[1]).value_or(0);
}

}  // namespace opsmith
