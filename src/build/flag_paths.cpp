#include "build/flag_paths.hpp"

#include <algorithm>
#include <string_view>

#include "base/text.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

struct PathOption {
  std::string_view name;
  FlagPaths::Paths FlagPaths::* list;
};

// The value follows in the same word, after "=" or not, or in the next word.
constexpr PathOption kPathOptions[] = {{"-I", &FlagPaths::header_folders},
                                       {"-isystem", &FlagPaths::header_folders},
                                       {"-iquote", &FlagPaths::header_folders},
                                       {"-idirafter", &FlagPaths::header_folders},
                                       {"--include-path", &FlagPaths::header_folders},
                                       {"--system-include", &FlagPaths::header_folders},
                                       {"/I", &FlagPaths::header_folders},
                                       {"-include", &FlagPaths::forced_headers},
                                       {"-imacros", &FlagPaths::forced_headers},
                                       {"--pre-include", &FlagPaths::forced_headers},
                                       {"/FI", &FlagPaths::forced_headers},
                                       {"-L", &FlagPaths::library_folders},
                                       {"--library-path", &FlagPaths::library_folders},
                                       {"/LIBPATH:", &FlagPaths::library_folders},
                                       {"@", &FlagPaths::other_files},
                                       {"--options-file", &FlagPaths::other_files},
                                       {"-optf", &FlagPaths::other_files},
                                       {"-T", &FlagPaths::other_files},
                                       {"--script", &FlagPaths::other_files},
                                       {"--version-script", &FlagPaths::other_files},
                                       {"--dynamic-list", &FlagPaths::other_files},
                                       {"/DEF:", &FlagPaths::other_files},
                                       {"-specs=", &FlagPaths::other_files},
                                       {"-fplugin=", &FlagPaths::other_files},
                                       {"-fprofile-use=", &FlagPaths::other_files},
                                       {"-fprofile-instr-use=", &FlagPaths::other_files},
                                       {"-fsanitize-ignorelist=", &FlagPaths::other_files}};

// The words as the tool that is meant gets them: "-Wl,-T,x" and "-Xcompiler=-I,x" are two each.
Strings unwrapped(const Strings& flags) {
  constexpr std::string_view kWrappers[] = {"-Wl,",     "-Wp,",           "-Xcompiler",      "--compiler-options",
                                            "-Xlinker", "-Xpreprocessor", "--linker-options"};
  Strings words;
  for (size_t at = 0; at < flags.size(); ++at) {
    const auto wraps = [&](std::string_view wrapper) { return flags[at].starts_with(wrapper); };
    const auto* wrapper = std::find_if(std::begin(kWrappers), std::end(kWrappers), wraps);
    if (wrapper == std::end(kWrappers)) {
      words.push_back(flags[at]);
      continue;
    }
    std::string list = flags[at].substr(wrapper->size());
    if (list.empty() && at + 1 < flags.size()) list = flags[++at];
    append(words, split(list.substr(list.starts_with('=') ? 1 : 0), wrapper->ends_with(',') ? "," : ", "));
  }
  return words;
}

void add_once(FlagPaths::Paths& list, const std::string& text) {
  const fs::path path = path_from_utf8(text);
  if (!path.empty() && std::find(list.begin(), list.end(), path) == list.end()) list.push_back(path);
}

void add_library_files(FlagPaths& paths, const std::string& name) {
  if (name.starts_with(':')) return add_once(paths.libraries, name.substr(1));
  for (const std::string& file : {"lib" + name + ".so", "lib" + name + ".a", name + ".lib"}) {
    add_once(paths.libraries, file);
  }
}

void add_paths(FlagPaths& paths, const Strings& flags) {
  const Strings words = unwrapped(flags);
  for (size_t at = 0; at < words.size(); ++at) {
    const std::string& word = words[at];
    const auto value_after = [&](std::string_view option) {
      if (word == option) return at + 1 < words.size() ? words[++at] : "";
      return word.substr(option.size() + (word[option.size()] == '=' ? 1 : 0));
    };
    const auto* option = std::find_if(std::begin(kPathOptions), std::end(kPathOptions),
                                      [&](const PathOption& known) { return word.starts_with(known.name); });
    if (option != std::end(kPathOptions)) {
      add_once(paths.*option->list, value_after(option->name));
    } else if (word.starts_with("-l")) {
      add_library_files(paths, value_after("-l"));
    } else if (!word.starts_with('-') && (word.ends_with(".a") || word.ends_with(".o") || word.ends_with(".lib"))) {
      add_once(paths.other_files, word);
    }
  }
}

}  // namespace

FlagPaths paths_in_flags(const Blueprint& blueprint) {
  FlagPaths paths;
  // Units differ only in their instruction sets.
  if (!blueprint.units.empty()) add_paths(paths, blueprint.units.front().flags);
  add_paths(paths, blueprint.link_flags);
  for (const std::string& name : blueprint.libraries) add_library_files(paths, name);
  return paths;
}

std::vector<fs::path> own_files_in_flags(const Blueprint& blueprint) {
  const FlagPaths paths = paths_in_flags(blueprint);
  FlagPaths::Paths named = paths.other_files;
  for (const fs::path& folder : paths.library_folders) {
    for (const fs::path& name : paths.libraries) named.push_back(folder / name);
  }
  std::vector<fs::path> files;
  for (const fs::path& path : named) {
    if (!path.has_root_path() && is_file(blueprint.folder / path)) files.push_back(blueprint.folder / path);
  }
  return files;
}

}  // namespace opsmith
