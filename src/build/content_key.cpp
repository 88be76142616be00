#include "build/content_key.hpp"

#include <algorithm>
#include <set>
#include <string_view>

#include "base/checksum.hpp"
#include "base/sha256.hpp"
#include "base/text.hpp"
#include "build/flag_paths.hpp"
#include "opsmith/abi.h"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr size_t kKeyDigits = 24;

std::string_view after_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t"), text.size()));
}

// Whether a directive can follow `before`. A mention of one in a comment or a string cannot.
bool starts_line(std::string_view before) {
  before = before.substr(0, before.find_last_not_of(" \t\f\v") + 1);
  return before.empty() || before == "\xef\xbb\xbf" || before.ends_with('\n') || before.ends_with('\r') ||
         before.ends_with("*/");
}

// Follows #include lines with no preprocessor, since a lookup must need no compiler. It takes both sides of every #if,
// which can cost a needless rebuild but never leaves a stale library.
class Transcript {
 public:
  explicit Transcript(const Blueprint& blueprint) : folder_(blueprint.folder), include_path_(blueprint.include_path) {
    const FlagPaths paths = paths_in_flags(blueprint);
    // What an absolute path leads to need not be on every machine that uses the library, so it is left to inputs.hpp.
    for (const fs::path& folder : paths.header_folders) {
      if (!folder.has_root_path()) flag_folders_.push_back(folder_ / folder);
    }
    for (const fs::path& name : paths.forced_headers) {
      if (!name.has_root_path()) forced_headers_.push_back(name);
    }
  }

  const std::string& text() const { return text_; }
  const std::vector<fs::path>& files() const { return files_; }
  const std::set<fs::path>& names_not_found() const { return names_not_found_; }

  void add(std::string_view field) { text_.append(std::to_string(field.size())).append(":").append(field); }

  void add_list(const std::vector<std::string>& fields) {
    add(std::to_string(fields.size()));
    for (const std::string& field : fields) add(field);
  }

  void add_source(const Unit& unit) {
    for (const fs::path& name : forced_headers_) add_header(name, folder_);
    add_file(folder_ / path_from_utf8(unit.source));
  }

 private:
  static constexpr std::string_view kInclude = "include";

  void add_file(const fs::path& file) {
    files_.push_back(file);
    if (!seen_.insert(fs::canonical(file)).second) return;
    const std::string content = read_file(file);
    add(content);
    for (size_t at = content.find('#'); at != std::string::npos; at = content.find('#', at + 1)) {
      const std::string_view directive = after_blanks(std::string_view(content).substr(at + 1));
      if (directive.starts_with(kInclude) && starts_line(std::string_view(content).substr(0, at)))
        add_included(after_blanks(directive.substr(kInclude.size())), file);
    }
  }

  void add_included(std::string_view operand, const fs::path& includer) {
    const bool quoted = operand.starts_with('"');
    if (!quoted && !operand.starts_with('<')) {
      // A macro or a continued line could name any header.
      for (const fs::path& folder : include_path_) add_headers_under(folder);
      return;
    }
    const fs::path name = path_from_utf8(operand.substr(1, operand.find_first_of(quoted ? "\"\n" : ">\n", 1) - 1));
    add_header(name, quoted ? includer.parent_path() : fs::path());
  }

  void add_header(const fs::path& name, const fs::path& first_folder) {
    // Whether such a folder comes before the include path depends on its option, so each counts.
    for (const fs::path& folder : flag_folders_) {
      if (is_file(folder / name)) add_file(folder / name);
    }
    std::vector<fs::path> folders = include_path_;
    if (!first_folder.empty()) folders.insert(folders.begin(), first_folder);
    const auto holder =
        std::find_if(folders.begin(), folders.end(), [&](const fs::path& folder) { return is_file(folder / name); });
    if (holder != folders.end()) {
      add_file(*holder / name);
    } else {
      names_not_found_.insert(name);
    }
  }

  void add_headers_under(const fs::path& folder) {
    constexpr std::string_view kExtensions[] = {".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".def"};
    if (!seen_.insert(fs::canonical(folder)).second) return;
    for (const fs::path& path : list_folder(folder)) {
      const std::string name = to_utf8(path.filename());
      const auto is_extension = [&](std::string_view extension) { return name.ends_with(extension); };
      if (name.starts_with('.')) continue;
      if (fs::is_directory(path)) {
        add_headers_under(path);
      } else if (is_file(path) && std::any_of(std::begin(kExtensions), std::end(kExtensions), is_extension)) {
        add(name);
        add_file(path);
      }
    }
  }

  fs::path folder_;
  std::vector<fs::path> include_path_;
  std::vector<fs::path> flag_folders_;
  std::vector<fs::path> forced_headers_;
  std::set<fs::path> names_not_found_;
  std::set<fs::path> seen_;
  std::vector<fs::path> files_;
  std::string text_;
};

std::vector<fs::path> files_beside_sources(const Blueprint& blueprint) {
  std::vector<fs::path> files = own_files_in_flags(blueprint);
  files.insert(files.begin(), blueprint.library_files.begin(), blueprint.library_files.end());
  return files;
}

}  // namespace

std::string content_key(const Blueprint& blueprint) {
  Transcript transcript(blueprint);
  transcript.add_list({std::to_string(OPSMITH_ABI_VERSION), name_of(blueprint.platform), name_of(blueprint.backend)});
  // An entry with no record of its inputs must not pass for one that needs it.
  if (blueprint.records_inputs) transcript.add("inputs");
  transcript.add_list(blueprint.link_flags);
  for (const std::string& name : blueprint.libraries) transcript.add_list({"library", name});
  for (const fs::path& file : files_beside_sources(blueprint)) {
    // Such a file may be large, and every load reads it.
    transcript.add_list({"library", to_utf8(file.filename()), std::to_string(checksum(read_file(file)))});
  }
  for (const Unit& unit : blueprint.units) {
    transcript.add(to_utf8(path_from_utf8(unit.source).filename()));
    transcript.add_list(unit.flags);
    transcript.add_list(unit.defines);
    transcript.add_source(unit);
  }
  return sha256(transcript.text()).substr(0, kKeyDigits);
}

KeyScope scope_of_key(const Blueprint& blueprint) {
  Transcript transcript(blueprint);
  for (const Unit& unit : blueprint.units) transcript.add_source(unit);
  KeyScope scope{.headers_not_found = transcript.names_not_found()};
  for (const fs::path& file : transcript.files()) scope.files.insert(file.lexically_normal());
  for (const fs::path& file : files_beside_sources(blueprint)) scope.files.insert(file.lexically_normal());
  return scope;
}

}  // namespace opsmith
