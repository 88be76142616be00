#include "build/scratch.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// Compilers on Windows stop at 260 characters, and nvcc's own files have long names.
constexpr size_t kLongestOnWindows = 140;

}  // namespace

bool suits_tools(const std::string& path, Backend backend, const Platform& host) {
  // Neither a shell nor nvcc's option parser finds anything special in these.
  const std::string plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+";
  if (host.system != "windows") return backend == Backend::kCpu || path.find_first_not_of(plain) == std::string::npos;
  if (path.size() > kLongestOnWindows) return false;
  if (backend == Backend::kCuda) return path.find_first_not_of(plain + ":\\~") == std::string::npos;
  // MinGW's tools know only the letters of the system's code page.
  return std::all_of(path.begin(), path.end(), [](char letter) { return static_cast<unsigned char>(letter) < 0x80; });
}

fs::path scratch_parent(const fs::path& preferred, Backend backend) {
  const Platform host = host_platform();
  const bool windows = host.system == "windows";
  if (backend == Backend::kCpu && suits_tools(to_utf8(preferred), backend, host)) return preferred;
  std::vector<fs::path> choices = temporary_folders();
  choices.insert(choices.begin(), preferred);
  // There the others all have the user's name in their path. Any user may make a folder in this one.
  if (windows) choices.push_back(path_from_utf8(environment_variable("ProgramData")));
  for (const fs::path& choice : choices) {
    std::error_code error;
    if (choice.empty()) continue;
    if (fs::path real = fs::canonical(choice, error); !error && suits_tools(to_utf8(real), backend, host)) return real;
  }
  if (backend == Backend::kCpu) return preferred;
  throw Error(std::string("nvcc needs a scratch folder whose path ") + (windows ? "is short and " : "") +
              "has only letters, digits and ._-+\n  fix: set " + (windows ? "TMP" : "TMPDIR") + " to one");
}

}  // namespace opsmith
