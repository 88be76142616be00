#include "resolve/target.hpp"

#include <algorithm>
#include <string_view>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith {
namespace {

struct Word {
  std::string_view text;
  std::string_view system{};
  std::string_view processor{};
};

// In a name, these may come in any order. Those that say nothing are a triple's vendor and C library.
constexpr Word kWords[] = {{"linux", "linux"},
                           {"windows", "windows"},
                           {"win", "windows"},
                           {"mingw32", "windows"},
                           {"mingw", "windows"},
                           {"mingw64", "windows"},
                           {"msvc", "windows"},
                           {"w64", "windows"},
                           {"win64", "windows", "x86_64"},
                           {"x86", "", ""},
                           {"64", "", "x86_64"},
                           {"x64", "", "x86_64"},
                           {"amd64", "", "x86_64"},
                           {"aarch64", "", "aarch64"},
                           {"arm64", "", "aarch64"},
                           {"gnu"},
                           {"pc"},
                           {"unknown"},
                           {"none"},
                           {"conda"},
                           {"redhat"},
                           {"suse"}};

// False if the name has already said otherwise.
bool settle(std::string& field, std::string_view value) {
  if (field.empty()) field = value;
  return value.empty() || field == value;
}

std::string install_cross_compiler(const Platform& target) {
  const char* package = target.system == "windows"     ? "g++-mingw-w64-x86-64-posix"
                        : target.processor == "x86_64" ? "g++-x86-64-linux-gnu"
                                                       : "g++-aarch64-linux-gnu";
  return "put " + triples_of(target).front() + "-g++ on PATH (apt install " + package +
         "), or set CXX to a compiler for " + name_of(target);
}

}  // namespace

Platform parse_target(const std::string& name) {
  std::string lower = name;
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  if (lower == "native" || lower == "host") return host_platform();
  Platform platform;
  bool understood = true;
  for (const std::string& text : split(lower, "-_/")) {
    const auto* word =
        std::find_if(std::begin(kWords), std::end(kWords), [&](const Word& one) { return one.text == text; });
    understood = understood && word != std::end(kWords) && settle(platform.system, word->system) &&
                 settle(platform.processor, word->processor);
  }
  const std::vector<std::string> known = {"linux-x86_64", "linux-aarch64", "windows-x86_64"};
  if (understood && std::count(known.begin(), known.end(), name_of(platform)) > 0) return platform;
  throw Error("\"" + name + "\" is not a target; the targets are " + join(known, ", "));
}

bool is_foreign(const Platform& target) { return name_of(target) != name_of(host_platform()); }

std::vector<std::string> triples_of(const Platform& target) {
  if (target.system == "windows") return {target.processor + "-w64-mingw32"};
  std::vector<std::string> triples;
  for (const char* rest :
       {"-linux-gnu", "-unknown-linux-gnu", "-none-linux-gnu", "-pc-linux-gnu", "-conda-linux-gnu"}) {
    triples.push_back(target.processor + rest);
  }
  return triples;
}

Toolchain resolve_cross(const std::vector<Compiler>& compilers, const Needs& needs, const Trial& trial) try {
  return resolve({.compilers = compilers}, needs, trial);
} catch (const NoToolchain& error) {
  const std::string message = error.what();
  const size_t reasons = message.find('\n');
  throw NoToolchain("no usable C++ compiler for " + name_of(needs.platform) +
                    message.substr(reasons, message.rfind("\n  fix: ") - reasons) +
                    "\n  fix: " + install_cross_compiler(needs.platform));
}

}  // namespace opsmith
