#include "wheel/inspect.hpp"

#include <algorithm>
#include <set>

#include "os/files.hpp"
#include "os/text.hpp"
#include "probe/python.hpp"
#include "wheel/gpu_code.hpp"
#include "wheel/project.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Part = Inspection::Part;

// Tries each argument: a module's name, or a library's absolute path. One library may need another, so those that fail
// get a second turn. The last word on each is "+", or "-" and the reason.
constexpr const char* kTryEach = R"py(
import ctypes, importlib, os, sys, traceback
def attempt(index, name, last_turn):
    say = lambda text: os.write(1, ("\0opsmith-%d=%s\0" % (index, text)).encode(errors="replace"))
    say("-Python crashed")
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
  return name.ends_with(".so") || name.ends_with(".pyd") || name.ends_with(".dll") ||
         name.find(".so.") != std::string::npos;
}

// Empty for a file that no import leads to, such as metadata.
std::string top_module_of(const fs::path& file_in_wheel) {
  const std::string top = to_utf8(*file_in_wheel.begin());
  const bool in_folder = file_in_wheel.has_parent_path();
  // A library called libfoo.so is there for others to link.
  const bool importable =
      file_in_wheel.extension() == ".py" ||
      (!in_folder && is_library(file_in_wheel) && !(top.starts_with("lib") && split(top, ".").size() == 2));
  const std::string name = in_folder ? top : top.substr(0, top.find('.'));
  return importable && name.find_first_of(".- ") == std::string::npos ? name : "";
}

// Projects ship folders such as tests and examples by accident, so a module that has the project's name stands for all.
Inspection contents_of(const fs::path& packages, const std::string& project) {
  Inspection inspection;
  std::set<std::string> modules;
  const std::set<fs::path> files(fs::recursive_directory_iterator(packages), {});
  for (const fs::path& file : files) {
    if (!is_file(file)) continue;
    const fs::path relative = file.lexically_relative(packages);
    modules.insert(top_module_of(relative));
    if (is_library(file)) inspection.libraries.push_back({.name = to_utf8(relative), .gpu_code = gpu_code_in(file)});
  }
  modules.erase("");
  const auto own = std::find_if(modules.begin(), modules.end(),
                                [&](const auto& name) { return distribution_name(name) == project; });
  for (const std::string& name : modules) {
    if (own == modules.end() || name == *own) inspection.modules.push_back({.name = name});
  }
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
  for (std::vector<Part>* parts : {&inspection.modules, &inspection.libraries}) {
    for (Part& part : *parts) {
      const std::vector<std::string> words = facts_in(tried.output, std::to_string(index++));
      part.failure = words.empty() ? "Python crashed before it got here" : words.back().substr(1);
    }
  }
  for (const std::string& piece : split(tried.output, std::string(1, '\0'))) {
    if (!piece.starts_with("opsmith-")) inspection.output += piece;
  }
}

}  // namespace

Inspection inspect_wheel(const fs::path& wheel, const Overlay& overlay, bool import_torch_first) {
  const Finished installed =
      overlay.run(overlay.pip_install({"--no-deps", "--no-index", "--ignore-installed", "--", to_utf8(wheel)}));
  if (installed.status != 0) throw Error(to_utf8(wheel) + " does not install:\n" + gist_of(installed));
  const std::string file_name = to_utf8(wheel.filename());
  Inspection inspection = contents_of(overlay.packages(), distribution_name(file_name.substr(0, file_name.find('-'))));

  const Finished completed = overlay.run(overlay.pip_install({"--", to_utf8(wheel)}));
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
