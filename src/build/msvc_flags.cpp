#include "build/msvc_flags.hpp"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/linking.hpp"

namespace opsmith {
namespace {

using Strings = std::vector<std::string>;

// The first row that matches decides. A last "*" matches any rest. An empty flag means that cl behaves so anyway, or
// that the result is the same without.
constexpr std::pair<std::string_view, std::string_view> kCounterparts[] = {
    {"-std=c++17", "/std:c++17"},
    {"-std=gnu++17", "/std:c++17"},
    {"-std=c++20", "/std:c++20"},
    {"-std=gnu++20", "/std:c++20"},
    {"-std=c++2a", "/std:c++20"},
    {"-std=c++2*", "/std:c++latest"},
    {"-std=gnu++2*", "/std:c++latest"},
    {"-O0", "/Od"},
    {"-Og", "/Od"},
    {"-O", "/O1"},
    {"-O1", "/O1"},
    {"-Os", "/O1"},
    {"-O2", "/O2"},
    {"-O3", "/O2"},
    {"-mavx", "/arch:AVX"},
    {"-mavx2", "/arch:AVX2"},
    {"-mfma", "/arch:AVX2"},
    {"-mf16c", "/arch:AVX2"},
    {"-mbmi*", "/arch:AVX2"},
    {"-mavx512*", "/arch:AVX512"},
    {"-march=x86-64-v3", "/arch:AVX2"},
    {"-march=x86-64-v4", "/arch:AVX512"},
    {"-march=x86-64", ""},
    {"-march=x86-64-v2", ""},
    {"-msse*", ""},
    {"-mssse3", ""},
    {"-mpopcnt", ""},
    {"-m64", ""},
    {"-mtune=*", ""},
    {"-ffast-math", "/fp:fast"},
    {"-fno-fast-math", "/fp:precise"},
    {"-ffp-contract=*", ""},
    {"-fno-math-errno", ""},
    {"-fno-trapping-math", ""},
    {"-fopenmp", "/openmp"},
    {"-fopenmp-simd", ""},
    {"-funsigned-char", "/J"},
    {"-fsigned-char", ""},
    {"-fPIC", ""},
    {"-fpic", ""},
    {"-fvisibility*", ""},
    {"-funroll-*", ""},
    {"-ftree-vectorize", ""},
    {"-fno-strict-aliasing", ""},
    {"-fno-omit-frame-pointer", ""},
    {"-fomit-frame-pointer", ""},
    {"-ffunction-sections", ""},
    {"-fdata-sections", ""},
    {"-fdiagnostics-*", ""},
    {"-flto*", ""},
    {"-pthread", ""},
    {"-pipe", ""},
    {"-pedantic*", ""},
    {"-g*", ""},
    {"-MD", ""},  // a list of headers to gcc, but the shared runtime to cl
    {"-w", "/W0"},
    {"-Wall", "/W3"},
    {"-Wextra", "/W4"},
    {"-Werror", "/WX"},
    {"-W*", ""}};

// Their value follows, in the same argument or the next.
constexpr std::pair<std::string_view, std::string_view> kWithValue[] = {
    {"-D", "/D"}, {"-U", "/U"}, {"-I", "/I"}, {"-isystem", "/I"}, {"-include", "/FI"}};

[[noreturn]] void refuse(const std::string& flag) {
  throw Error("MSVC has no counterpart of the flag " + flag +
              "\n  fix: take it out of the op's \"flags\", or write MSVC's own there, starting with /");
}

bool matches(std::string_view pattern, std::string_view flag) {
  return pattern.ends_with('*') ? flag.starts_with(pattern.substr(0, pattern.size() - 1)) : flag == pattern;
}

// If flags[at] is `option`, its value; `at` then stands on the last argument used.
std::optional<std::string> value_of(std::string_view option, const Strings& flags, size_t& at) {
  if (!flags[at].starts_with(option)) return std::nullopt;
  if (flags[at] != option) return flags[at].substr(option.size());
  if (at + 1 == flags.size()) throw Error("the flag " + flags[at] + " has no value after it");
  return flags[++at];
}

std::string counterpart_of(const Strings& flags, size_t& at, const Version& cl) {
  const std::string& flag = flags[at];
  if (flag.starts_with('/')) return flag;
  for (const auto& [option, theirs] : kWithValue) {
    if (const auto value = value_of(option, flags, at)) return std::string(theirs) + *value;
  }
  // Before Visual Studio 2022, cl fused products and sums unless told to be strict.
  if (flag == "-ffp-contract=off" && cl < Version{19, 30, 0}) return "/fp:strict";
  if (flag.starts_with("-Wa,") || flag.starts_with("-Wp,")) refuse(flag);
  for (const auto& [pattern, theirs] : kCounterparts) {
    if (matches(pattern, flag)) return std::string(theirs);
  }
  refuse(flag);
}

// What the flag sets, if it is one of a kind of which cl takes one.
std::string_view setting_of(std::string_view flag) {
  for (const std::string_view setting : {"/std:", "/arch:", "/fp:"}) {
    if (flag.starts_with(setting)) return setting;
  }
  if (flag == "/Od" || flag == "/O1" || flag == "/O2") return "/O";
  return flag.size() == 3 && flag.starts_with("/W") && flag != "/WX" ? "/W" : "";
}

}  // namespace

Strings flags_for_cl(const Strings& flags, const Version& cl) {
  Strings result;
  for (size_t at = 0; at < flags.size(); ++at) {
    const std::string flag = counterpart_of(flags, at, cl);
    if (flag.empty()) continue;
    const std::string_view setting = setting_of(flag);
    const auto earlier = std::find_if(result.begin(), result.end(), [&](const std::string& other) {
      return !setting.empty() && setting_of(other) == setting;
    });
    if (earlier == result.end()) {
      result.push_back(flag);
    } else {
      // gcc's instruction sets add up, and their names here sort from narrow to wide.
      *earlier = setting == "/arch:" ? std::max(*earlier, flag) : flag;
    }
  }
  return result;
}

Strings flags_for_nvcc_with_cl(const Strings& flags, const Version& cl) {
  Strings result;
  Strings for_host;
  for (size_t at = 0; at < flags.size(); ++at) {
    const size_t equals = flags[at].find('=');
    const std::string option = flags[at].substr(0, equals);
    const bool is_for_host = option == "-Xcompiler" || option == "--compiler-options";
    if (!is_for_host && option != "-Xlinker" && option != "--linker-options") {
      result.push_back(flags[at]);
      continue;
    }
    const std::string value = value_of(option, flags, at).value_or("").substr(equals == std::string::npos ? 0 : 1);
    if (!is_for_host) continue;
    for (const std::string& flag : split(value, ", ")) for_host.push_back(flag);
  }
  for (const std::string& flag : flags_for_cl(sort_flags(for_host, Backend::kCpu).compile, cl)) {
    result.push_back("-Xcompiler=" + flag);
  }
  return result;
}

Strings flags_for_link(const Strings& flags) {
  Strings result;
  for (size_t at = 0; at < flags.size(); ++at) {
    const std::string& flag = flags[at];
    // The objects name their runtimes, which are static already.
    if (flag.starts_with("-fopenmp") || flag.starts_with("-flto") || flag.starts_with("-static-lib")) continue;
    if (const auto folder = value_of("-L", flags, at)) {
      result.push_back("/LIBPATH:" + *folder);
    } else if (const auto name = value_of("-l", flags, at)) {
      if (!is_part_of_windows_runtime(*name)) result.push_back(library_for_link(*name));
    } else {
      const auto handed_on = flag.starts_with("-Wl,") ? flag.substr(4) : value_of("-Xlinker", flags, at).value_or(flag);
      if (!handed_on.starts_with('/')) refuse(flag == "-Xlinker" ? flag + " " + handed_on : flag);
      result.push_back(handed_on);
    }
  }
  return result;
}

std::string library_for_link(const std::string& name) { return name.ends_with(".lib") ? name : name + ".lib"; }

}  // namespace opsmith
