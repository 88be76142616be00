#include "wheel/inspect.hpp"

#include <algorithm>
#include <set>

#include "base/elf.hpp"
#include "base/fatbin.hpp"
#include "base/text.hpp"
#include "build/linking.hpp"
#include "os/files.hpp"
#include "probe/python.hpp"
#include "wheel/project.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Part = Inspection::Part;

// Tries each argument: a module's name, or a library's absolute path. One library may need another, so those that fail
// get a second turn. The last word on each is "+", or "-" and the reason. faulthandler ends one that hangs,
// even in native code, and prints "Timeout (".
constexpr const char* kTryEach = R"py(
import ctypes, faulthandler, importlib, os, sys, traceback
def attempt(index, name, last_turn):
    say = lambda text: os.write(1, ("\0opsmith-%d=%s\0" % (index, text)).encode(errors="replace"))
    say("-Python crashed")
    faulthandler.dump_traceback_later(300, exit=True)
    try:
        ctypes.CDLL(name) if os.path.isabs(name) else importlib.import_module(name)
    except BaseException as error:
        say("-%s: %s" % (type(error).__name__, error))
        if last_turn:
            traceback.print_exc()
        return False
    say("+")
    return True
failed = [(index, name) for index, name in enumerate(sys.argv[1:]) if not attempt(index, name, not os.path.isabs(name))]
for index, name in failed:
    if os.path.isabs(name):
        attempt(index, name, True)
sys.stderr.flush()
os._exit(0)
)py";

bool is_library(const fs::path& file) {
  const std::string name = to_utf8(file.filename());
  return is_shared_library(name) || name.ends_with(".pyd") || name.ends_with(".dll");
}

// The outermost package that holds the file. Importing a namespace runs nothing, so a package in one stands for itself,
// as does a module that has the project's name. Empty for a file that no import leads to, such as metadata.
std::string module_of(const fs::path& packages, const fs::path& file, const std::string& project) {
  const std::string leaf = to_utf8(file.filename());
  // A library called libfoo.so is there for others to link.
  const bool is_extension =
      (leaf.ends_with(".so") || leaf.ends_with(".pyd")) && !(leaf.starts_with("lib") && split(leaf, ".").size() == 2);
  if (!is_extension && !leaf.ends_with(".py")) return {};
  std::string name;
  fs::path folder = packages;
  for (const fs::path& step : file.parent_path()) {
    if (to_utf8(step).find_first_of(".- ") != std::string::npos) return {};
    name += to_utf8(step);
    folder /= step;
    if (is_file(folder / "__init__.py")) return name;
    name += '.';
  }
  name += leaf.substr(0, leaf.find('.'));
  if (name.find_first_of("- ") != std::string::npos) return {};
  return distribution_name(name) == project ? name : name.substr(0, name.find('.'));
}

// Projects ship folders such as tests by accident, so the modules that have the project's name stand for all.
void keep_the_projects_own(std::set<std::string>& modules, const std::string& project) {
  const auto drop_unless_all = [&](const auto& is_stray) {
    if (!std::all_of(modules.begin(), modules.end(), is_stray)) std::erase_if(modules, is_stray);
  };
  const auto top_of = [](const std::string& name) { return name.substr(0, name.find('.')); };
  drop_unless_all([&](const std::string& name) {
    return distribution_name(name) != project && distribution_name(top_of(name)) != project;
  });
  const std::set<std::string> strays = {"benchmarks", "docs", "examples", "setup", "test", "tests"};
  drop_unless_all([&](const std::string& name) { return strays.contains(top_of(name)); });
}

Inspection contents_of(const fs::path& packages, const std::string& project) {
  Inspection inspection;
  std::set<std::string> modules;
  const std::set<fs::path> files(fs::recursive_directory_iterator(packages), {});
  for (const fs::path& file : files) {
    if (!is_file(file)) continue;
    const fs::path relative = file.lexically_relative(packages);
    modules.insert(module_of(packages, relative, project));
    if (!is_library(file)) continue;
    inspection.libraries.push_back({.name = to_utf8(relative),
                                    .gpu_code = gpu_code_in(BinaryReader(file)),
                                    .run_path = read_elf_links(BinaryReader(file)).fixed_run_path});
    sort_and_merge(inspection.libraries.back().gpu_code);
  }
  modules.erase("");
  keep_the_projects_own(modules, project);
  for (const std::string& name : modules) inspection.modules.push_back({.name = name});
  return inspection;
}

void try_parts(Inspection& inspection, const Overlay& overlay, bool import_torch_first) {
  Command command = {to_utf8(overlay.interpreter()), "-I", "-X", "faulthandler", "-c", kTryEach};
  if (import_torch_first) command.emplace_back("torch");
  size_t index = import_torch_first ? 1 : 0;
  for (const Part& module : inspection.modules) command.push_back(module.name);
  for (const Part& library : inspection.libraries)
    command.push_back(to_utf8(overlay.packages() / path_from_utf8(library.name)));

  const Finished tried = overlay.run(command);
  const bool hung = tried.output.find("Timeout (") != std::string::npos;
  for (std::vector<Part>* parts : {&inspection.modules, &inspection.libraries}) {
    for (Part& part : *parts) {
      const std::vector<std::string> words = facts_in(tried.output, std::to_string(index++));
      part.failure = words.empty() ? "Python ended before it got here" : words.back().substr(1);
      if (hung && part.failure == "Python crashed") part.failure = "it hung, and was stopped";
    }
  }
  for (const std::string& piece : split(tried.output, std::string(1, '\0'))) {
    if (!piece.starts_with("opsmith-")) inspection.output += piece;
  }
}

}  // namespace

Inspection inspect_wheel(const fs::path& wheel, const Overlay& overlay, bool import_torch_first) {
  const Finished installed =
      overlay.run(overlay.pip_install({"--no-deps", "--no-index", "--ignore-installed", "--", file_url(wheel)}));
  if (installed.status != 0) throw Error(to_utf8(wheel) + " does not install:\n" + gist_of(installed));
  const std::string file_name = to_utf8(wheel.filename());
  Inspection inspection = contents_of(overlay.packages(), distribution_name(file_name.substr(0, file_name.find('-'))));

  const Finished completed = overlay.run(overlay.pip_install({"--", file_url(wheel)}));
  if (completed.status != 0) {
    inspection.notes.push_back("what the wheel requires could not be installed beside it:\n" + gist_of(completed));
  }
  try_parts(inspection, overlay, import_torch_first);
  return inspection;
}

std::vector<Architecture> gpu_code_of(const Inspection& inspection) {
  std::vector<Architecture> code;
  for (const Part& library : inspection.libraries)
    code.insert(code.end(), library.gpu_code.begin(), library.gpu_code.end());
  sort_and_merge(code);
  return code;
}

}  // namespace opsmith
