#include "build/linking.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

bool starts_with_any(std::string_view flag, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(), [&](auto prefix) { return flag.starts_with(prefix); });
}

// Not every flag may reach the link: -ffast-math there would change the rounding of the process that loads the op.
bool is_for_both(std::string_view flag) {
  return flag == "-pg" || starts_with_any(flag, {"-fopenmp", "-fopenacc", "-fsanitize", "-fno-sanitize", "-flto",
                                                 "-fprofile-", "--coverage", "-stdlib="});
}

SortedFlags sort_host_flags(const Strings& flags) {
  SortedFlags sorted;
  for (size_t at = 0; at < flags.size(); ++at) {
    const std::string& flag = flags[at];
    const bool link_only = starts_with_any(flag, {"-l", "-L", "-Wl,", "-Xlinker", "-fuse-ld=", "-static-lib"});
    Strings& list = link_only ? sorted.link : sorted.compile;
    list.push_back(flag);
    if (is_for_both(flag)) sorted.link.push_back(flag);
    const bool takes_next = flag == "-l" || flag == "-L" || flag == "-mllvm" || flag.starts_with("-X");
    if (takes_next && at + 1 < flags.size()) list.push_back(flags[++at]);
  }
  return sorted;
}

// The list that nvcc's "-Xcompiler=a,b" or "-Xcompiler a,b" hands on, if flags[at] is that option.
Strings handed_on(const Strings& flags, size_t at, std::initializer_list<std::string_view> spellings) {
  const std::string& flag = flags[at];
  const size_t equals = flag.find('=');
  if (std::find(spellings.begin(), spellings.end(), flag.substr(0, equals)) == spellings.end()) return {};
  if (equals != std::string::npos) return split(flag.substr(equals + 1), ", ");
  return at + 1 < flags.size() ? split(flags[at + 1], ", ") : Strings();
}

// nvcc passes over the options for the link when it only compiles. "-l" is not sorted: -lineinfo starts with it too.
SortedFlags sort_nvcc_flags(const Strings& flags) {
  SortedFlags sorted;
  bool is_value = false;
  for (size_t at = 0; at < flags.size(); ++at) {
    const std::string& flag = flags[at];
    const bool is_bare = !is_value && flag.starts_with("-fopenmp");
    sorted.compile.push_back(is_bare ? "-Xcompiler=" + flag : flag);
    if (is_bare) sorted.link.push_back(flag);
    if (!is_value && flag.starts_with("-L")) {
      sorted.link.push_back(flag == "-L" && at + 1 < flags.size() ? flag + flags[at + 1] : flag);
    }
    const Strings for_host = handed_on(flags, at, {"-Xcompiler", "--compiler-options"});
    const Strings for_linker = handed_on(flags, at, {"-Xlinker", "--linker-options"});
    for (const std::string& option : sort_host_flags(for_host).link) sorted.link.push_back(option);
    for (const std::string& option : for_linker) sorted.link.insert(sorted.link.end(), {"-Xlinker", option});
    is_value = (!for_host.empty() || !for_linker.empty()) && flag.find('=') == std::string::npos;
  }
  return sorted;
}

// Not "-Wl,", which would cut a path at its commas.
void add_search_path(Strings& arguments, const std::string& folder) {
  arguments.insert(arguments.end(), {"-Xlinker", "-rpath", "-Xlinker", folder});
}

}  // namespace

SortedFlags sort_flags(const Strings& flags, Backend backend) {
  return backend == Backend::kCuda ? sort_nvcc_flags(flags) : sort_host_flags(flags);
}

bool is_shared_library(std::string_view name) {
  return name.substr(0, name.find_last_not_of(".0123456789") + 1).ends_with(".so");
}

bool is_part_of_windows_runtime(std::string_view name) {
  return name == "m" || name == "c" || name == "pthread" || name == "dl" || name == "rt" || name == "stdc++";
}

Linkage link_libraries(const Strings& names, const std::vector<fs::path>& files, const Toolkit& toolkit) {
  Linkage linkage;
  if (names.empty() && files.empty()) return linkage;
  Strings& arguments = linkage.arguments;
  // The old kind of search path also serves the libraries' own needs. In a group, their order does not matter.
  arguments = {"-Wl,--disable-new-dtags,--start-group"};
  for (const fs::path& file : files) {
    if (is_shared_library(to_utf8(file.filename()))) {
      // Given a path, the linker would record that path for a library with no soname.
      arguments.insert(arguments.end(), {"-L" + to_utf8(file.parent_path()), "-l:" + to_utf8(file.filename())});
      linkage.dependencies.own.push_back(file);
    } else {
      arguments.push_back(to_utf8(file));
    }
  }
  if (!linkage.dependencies.own.empty()) add_search_path(arguments, std::string("$ORIGIN/") + kOwnFolder);

  for (const std::string& name : names) {
    if (const auto found = toolkit.libraries.find(name); found != toolkit.libraries.end()) {
      arguments.push_back(to_utf8(found->second));
      add_search_path(arguments, to_utf8(found->second.parent_path()));
      linkage.dependencies.toolkit.push_back(found->second);
      continue;
    }
    // The toolkit's static libraries, and its stand-in for the driver's.
    if (const fs::path folder = toolkit.static_runtime.parent_path(); !folder.empty()) {
      arguments.insert(arguments.end(), {"-L" + to_utf8(folder), "-L" + to_utf8(folder / "stubs")});
    }
    arguments.push_back("-l" + name);
  }
  arguments.emplace_back("-Wl,--end-group");
  return linkage;
}

}  // namespace opsmith
