#include "cli/new.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "build/folders.hpp"
#include "build/manifest.hpp"
#include "cli/output.hpp"
#include "os/console.hpp"
#include "os/files.hpp"
#include "os/user_path.hpp"

namespace opsmith::cli {
namespace {

namespace fs = std::filesystem;

using Files = std::map<fs::path, std::string>;  // by their paths from the op's folder

constexpr std::string_view kNewDetails =
    R"(Writes a small working op to start from: scale(x, out, factor), with a CPU and a CUDA back end. The op is named
after the folder, which must be new or empty.)";

constexpr std::string_view kNextSteps = R"(
  opsmith build .
  python -c 'import numpy, opsmith; x = numpy.ones(3, "float32"); opsmith.load(".").scale(x, x, 2); print(x)'

Then edit scale.hpp, cpu/scale.cpp and cuda/scale.cu. The next opsmith.load builds what changed.)";

constexpr std::string_view kNameMark = "@NAME@";
constexpr size_t kLongestName = 64;

std::string name_after(const fs::path& folder) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  std::string words = to_utf8(folder.filename());
  std::ranges::replace_if(words, [&](char letter) { return kAllowed.find(letter) == std::string_view::npos; }, ' ');
  const std::string name = join(split(words, " "), "_").substr(0, kLongestName);
  return name.empty() ? "op" : name;
}

// The suffix ".in" keeps a file from taking effect where the template lies: its manifest is no bundled op's.
Files read_template(const fs::path& source, const std::string& name) {
  Files files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(source)) {
    if (entry.is_directory()) continue;
    fs::path path = entry.path().lexically_relative(source);
    if (path.extension() == ".in") path.replace_extension();
    std::string text = read_file(entry.path());
    if (const size_t mark = text.find(kNameMark); mark != std::string::npos) text.replace(mark, kNameMark.size(), name);
    files[path] = text;
  }
  return files;
}

// Takes back all that it made, unless it is told to keep it.
class Draft {
 public:
  Draft() = default;
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    for (const fs::path& path : std::views::reverse(made_)) fs::remove(path, ignored);
  }

  void write(const fs::path& file, const std::string& text) {
    make_folder(file.parent_path());
    made_.push_back(file);
    write_file(file, text);
  }

  void keep() { made_.clear(); }

 private:
  void make_folder(const fs::path& folder) {
    if (fs::is_directory(folder)) return;
    make_folder(folder.parent_path());
    if (fs::create_directory(folder)) made_.push_back(folder);
  }

  std::vector<fs::path> made_;
};

// In place, not by a rename: an empty folder may be a shell's working folder or a mount point.
void write_op(const fs::path& folder, const Files& files) {
  if (fs::exists(fs::symlink_status(folder)) && !(fs::is_directory(folder) && fs::is_empty(folder))) {
    throw Error(to_utf8(folder) + " is already there, and is not an empty folder\n  fix: name a new or empty folder");
  }
  const DeferredInterrupt interrupt;
  Draft draft;
  for (const auto& [path, text] : files) {
    if (path != kManifestName) draft.write(folder / path, text);
  }
  // Last, so that not even a killed run leaves something that passes for an op.
  draft.write(folder / kManifestName, files.at(kManifestName));
  draft.keep();
}

std::string shell_word(const fs::path& path) {
  std::string word = "'";
  for (const char letter : to_utf8(path)) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

ExitStatus run_new_command(const Arguments& arguments) try {
  if (arguments.operands().size() != 1 || arguments.operands()[0].empty()) throw UsageError("name one folder");
  fs::path folder = fs::weakly_canonical(user_path(arguments.operands()[0]));
  if (!folder.has_filename()) folder = folder.parent_path();
  const fs::path source = find_folders().ops / "template";
  if (!is_file(source / "op.json.in")) {
    throw Error("there is no template in " + to_utf8(source) + "\n  fix: install opsmith again");
  }

  const std::string name = name_after(folder);
  write_op(folder, read_template(source, name));
  print_result("Made the op " + name + ". To build it and call it:\n\n  cd " + shell_word(folder) +
               std::string(kNextSteps));
  return ExitStatus::kDone;
} catch (const fs::filesystem_error& error) {
  throw Error("cannot make the op: " + to_utf8(error.path1()) + ": " + error.code().message() +
              "\n  fix: name a new folder in a place that you can write to");
}

}  // namespace

Subcommand new_command() {
  return {.name = "new",
          .synopsis = "DIR",
          .summary = "write a working op to start from",
          .details = kNewDetails,
          .options = {},
          .run = run_new_command};
}

}  // namespace opsmith::cli
