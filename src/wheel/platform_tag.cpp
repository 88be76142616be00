#include "wheel/platform_tag.hpp"

#include <algorithm>
#include <set>

#include "base/elf.hpp"

namespace opsmith {

std::vector<std::string> outside_needs(const std::vector<Member>& libraries) {
  // manylinux also allows libstdc++, zlib and others, but only up to versions that are not checked here.
  std::set<std::string> present = {
      "libc.so.6",    "libm.so.6",      "libdl.so.2",           "librt.so.1",           "libpthread.so.0",
      "libutil.so.1", "libresolv.so.2", "ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1"};
  for (const Member& library : libraries) present.insert(library.name.substr(library.name.rfind('/') + 1));
  std::set<std::string> needs;
  for (const Member& library : libraries) {
    for (const std::string& name : read_elf_links({library.name, library.content}).needed) {
      if (!present.contains(name)) needs.insert(name);
    }
  }
  return {needs.begin(), needs.end()};
}

std::string platform_tag(const Platform& platform, int glibc_minor, bool has_outside_needs) {
  if (platform.system == "windows") return platform.processor == "aarch64" ? "win_arm64" : "win_amd64";
  if (has_outside_needs) return "linux_" + platform.processor;
  constexpr int kOldestOnEveryProcessor = 17;
  return "manylinux_2_" + std::to_string(std::max(glibc_minor, kOldestOnEveryProcessor)) + "_" + platform.processor;
}

}  // namespace opsmith
