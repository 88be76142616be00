#include "build/inputs.hpp"

#include <algorithm>
#include <optional>

#include "base/checksum.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "build/content_key.hpp"
#include "build/flag_paths.hpp"
#include "build/search_variables.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "probe/paths.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Paths = std::vector<fs::path>;

// A record is the options, and then four fields for each input. Each field is a colon, its text and a null.
struct Input {
  std::string kind;      // kHeader or kLibrary
  std::string name;      // that a search finds it by; empty if none does
  std::string path;      // absolute, or from the op's folder; empty if the search found nothing
  std::string checksum;  // empty with the path

  auto operator<=>(const Input&) const = default;
};
constexpr const char* kHeader = "header";
constexpr const char* kLibrary = "library";
constexpr size_t kInputFields = 4;

std::string as_field(const std::string& text) { return ":" + text + '\0'; }

std::string checksum_of_file(const fs::path& file) { return std::to_string(checksum(read_file(file))); }

// By its spelling alone, so that a link or a ".." after the folder moves with it. cl gives paths in small letters.
std::optional<fs::path> path_from(const fs::path& folder, const fs::path& file) {
  const bool ignores_case = host_platform().system == "windows";
  const auto spelling = [&](const fs::path& part) {
    return ignores_case ? lower_case(to_utf8(fs::path(part).make_preferred())) : to_utf8(part);
  };
  auto part = file.begin();
  for (const fs::path& wanted : folder) {
    if (wanted.empty()) continue;
    if (part == file.end() || spelling(*part++) != spelling(wanted)) return std::nullopt;
  }
  fs::path rest;
  for (; part != file.end(); ++part) rest /= *part;
  return rest;
}

// /usr/include, /usr/lib64, /usr/share, /lib and a cross compiler's /usr/aarch64-linux-gnu, but not /usr/local or
// /usr/src.
bool is_the_systems(const fs::path& path) {
  const std::vector<std::string> parts = split(lower_case(to_utf8(real_path(path))), "/\\");
  const auto has = [&](const char* part) { return std::find(parts.begin(), parts.end(), part) != parts.end(); };
  const auto is_lib = [](const std::string& part) { return part == "lib" || part == "lib32" || part == "lib64"; };
  if (has("microsoft visual studio") || has("windows kits")) return true;
  if (parts.size() < 2) return false;
  const bool is_triple = parts[1].find("-linux-") != std::string::npos || parts[1].ends_with("-mingw32");
  return is_lib(parts[0]) ||
         (parts[0] == "usr" && (is_lib(parts[1]) || parts[1] == "include" || parts[1] == "share" || is_triple));
}

// The options that only choose or admit the host compiler are left out, as the compiler itself is.
std::string options_in_variables(const Blueprint& blueprint) {
  std::vector<const char*> variables;
  if (blueprint.backend == Backend::kCuda) variables = {"NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"};
  if (host_platform().system == "windows") variables.insert(variables.end(), {"CL", "_CL_", "LINK", "_LINK_"});
  std::vector<std::string> options;
  for (const char* variable : variables) {
    const std::vector<std::string> words = split(environment_variable(variable), " \t");
    for (size_t at = 0; at < words.size(); ++at) {
      const std::string& word = words[at];
      if (word.starts_with("-ccbin") || word.starts_with("--compiler-bindir")) {
        if (word.find('=') == std::string::npos) ++at;
      } else if (!word.ends_with("-allow-unsupported-compiler")) {
        options.push_back(word);
      }
    }
  }
  return join(options, " ");
}

const Paths& folders_for(const std::string& kind, const Surroundings& surroundings) {
  return kind == kHeader ? surroundings.header_folders : surroundings.library_folders;
}

// Empty if no folder has it.
fs::path search_for(const fs::path& name, const Paths& folders) {
  const auto holder =
      std::find_if(folders.begin(), folders.end(), [&](const fs::path& folder) { return is_file(folder / name); });
  return holder == folders.end() ? fs::path() : *holder / name;
}

class Recorder {
 public:
  Recorder(const Blueprint& blueprint, const Toolchain& toolchain, fs::file_time_type start)
      : surroundings_(surroundings_of(blueprint)), scope_(scope_of_key(blueprint)), start_(start) {
    const fs::path& runtime = toolchain.toolkit.static_runtime;
    if (!runtime.empty()) toolkit_ = real_path(runtime).parent_path().parent_path();
    // Also the names that the system supplied, or nobody: one may yet appear in a folder that comes first.
    for (const fs::path& name : scope_.headers_not_found) add_name(kHeader, name);
    for (const fs::path& name : paths_in_flags(blueprint).libraries) add_name(kLibrary, name);
  }

  void add_file(const char* kind, const fs::path& as_listed) {
    const fs::path file = surroundings_.folder / as_listed;
    if (!is_file(file) || scope_.files.contains(file.lexically_normal())) return;
    const bool is_toolkits = !toolkit_.empty() && path_from(toolkit_, real_path(file));
    if (!path_from(surroundings_.folder, file) && (is_toolkits || is_the_systems(file))) return;
    const Paths& folders = folders_for(kind, surroundings_);
    for (const fs::path& folder : folders) {
      const std::optional<fs::path> name = path_from(folder, file);
      if (name && same_file(search_for(*name, folders), file)) return add_name(kind, *name);
    }
    add(kind, {}, file);
  }

  std::string text() const {
    std::string text = as_field(surroundings_.options);
    for (const Input& input : inputs_) {
      text += as_field(input.kind) + as_field(input.name) + as_field(input.path) + as_field(input.checksum);
    }
    return text;
  }

 private:
  void add_name(const char* kind, const fs::path& name) {
    const fs::path file = search_for(name, folders_for(kind, surroundings_));
    if (file.empty()) {
      inputs_.insert({kind, to_utf8(name), "", ""});
    } else {
      add(kind, name, file);
    }
  }

  void add(const char* kind, const fs::path& name, const fs::path& file) {
    inputs_.insert(
        {kind, to_utf8(name), to_utf8(path_from(surroundings_.folder, file).value_or(file)), checksum_of_file(file)});
    const fs::file_time_type written = fs::last_write_time(file);
    if (written > start_ && written <= fs::file_time_type::clock::now()) {
      throw Error(to_utf8(file) + " changed while the op was being built\n  fix: build it again");
    }
  }

  Surroundings surroundings_;
  KeyScope scope_;
  fs::file_time_type start_;
  fs::path toolkit_;
  std::set<Input> inputs_;
};

Currency currency_of_input(const Input& input, const Surroundings& surroundings) {
  const fs::path path = path_from_utf8(input.path);
  if (!input.name.empty()) {
    const fs::path found = search_for(path_from_utf8(input.name), folders_for(input.kind, surroundings));
    if (!found.empty()) return checksum_of_file(found) == input.checksum ? Currency::kCurrent : Currency::kStale;
    if (path.empty()) return Currency::kCurrent;
  }
  const fs::path file = surroundings.folder / path;
  if (!is_file(file)) return path.has_root_path() ? Currency::kUnconfirmed : Currency::kStale;
  if (checksum_of_file(file) != input.checksum) return Currency::kStale;
  return input.name.empty() ? Currency::kCurrent : Currency::kUnconfirmed;
}

}  // namespace

Surroundings surroundings_of(const Blueprint& blueprint) {
  const FlagPaths named = paths_in_flags(blueprint);
  const auto search_path_of = [&](Paths folders, const auto& variables, const char* local) {
    for (const char* variable : variables) {
      for (const fs::path& folder : folders_in_variable(variable)) folders.push_back(folder);
    }
    if (host_platform().system == "linux") folders.emplace_back(local);
    std::erase_if(folders, [](const fs::path& folder) { return folder.has_root_path() && is_the_systems(folder); });
    for (fs::path& folder : folders) folder = blueprint.folder / folder;
    return folders;
  };
  Paths headers = named.header_folders;
  headers.insert(headers.end(), blueprint.include_path.begin(), blueprint.include_path.end());
  return {blueprint.folder, search_path_of(headers, kHeaderVariables, "/usr/local/include"),
          search_path_of(named.library_folders, kLibraryVariables, "/usr/local/lib"), options_in_variables(blueprint)};
}

std::string record_inputs(const Blueprint& blueprint, const Toolchain& toolchain, const FilesRead& read,
                          fs::file_time_type start) {
  Recorder recorder(blueprint, toolchain, start);
  for (const std::string& file : read.headers) recorder.add_file(kHeader, path_from_utf8(file));
  for (const std::string& file : read.libraries) recorder.add_file(kLibrary, path_from_utf8(file));
  for (const fs::path& file : paths_in_flags(blueprint).other_files) recorder.add_file(kLibrary, file);
  return recorder.text();
}

Currency currency_of(const std::string& record, const Surroundings& surroundings) try {
  std::vector<std::string> fields = split(record, std::string(1, '\0'));
  for (std::string& field : fields) field.erase(0, 1);
  if (fields.size() % kInputFields != 1 || fields[0] != surroundings.options) return Currency::kStale;
  Currency least = Currency::kCurrent;
  for (size_t at = 1; at < fields.size() && least != Currency::kStale; at += kInputFields) {
    const Input input{fields[at], fields[at + 1], fields[at + 2], fields[at + 3]};
    least = std::min(least, currency_of_input(input, surroundings));
  }
  return least;
} catch (const std::runtime_error&) {
  return Currency::kStale;  // a file cannot be read, and the compiler will say which
}

}  // namespace opsmith
