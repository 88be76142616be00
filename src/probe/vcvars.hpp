// The environment that Visual Studio's vcvarsall.bat makes for one toolset.
#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace opsmith {

// <instance>/VC/Tools/MSVC/14.44.35207/bin/Hostx64/x64/cl.exe, taken apart.
struct Toolset {
  std::filesystem::path folder{};
  std::filesystem::path vcvarsall{};
  std::string version{};     // "14.44.35207"
  std::string processors{};  // as vcvarsall.bat takes them: "x64" or "x86_x64"
};

// Nothing for a cl that lies elsewhere, or whose instance has no vcvarsall.bat.
std::optional<Toolset> toolset_of(const std::filesystem::path& cl);

// The variables that it adds to `inherited` or changes there. All names are in capitals. Throws Error.
std::map<std::string, std::string> run_vcvars(const Toolset& toolset,
                                              const std::map<std::string, std::string>& inherited,
                                              std::chrono::milliseconds patience);

}  // namespace opsmith
