#include "wheel/inspect.hpp"

#include <algorithm>
#include <csignal>
#include <set>
#include <sstream>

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

// Tries each argument after the first: a module's name, or a library's absolute path. One library may need another, so
// those that fail get a second turn. A library that the loader lacks is taken from the first argument's folder. The
// words on each are "?" as it is begun, then "+", or "-" and the reason. faulthandler ends one that hangs, even in
// native code, and prints "Timeout (".
constexpr const char* kTryEach = R"py(
import ctypes, faulthandler, importlib, os, re, sys, traceback
say = lambda *fact: os.write(1, ("\0opsmith-%s=%s\0" % fact).encode(errors="replace"))
toolkit, *names = sys.argv[1:]
borrowed, shown = [], []
def load(name):
    try:
        ctypes.CDLL(name) if os.path.isabs(name) else importlib.import_module(name)
    except (ImportError, OSError) as error:
        absent = re.search(r"(lib[\w.+-]+): cannot open shared object", str(error))
        if not (toolkit and absent) or absent[1] in borrowed or not os.path.isfile(os.path.join(toolkit, absent[1])):
            raise
    else:
        return
    borrowed.append(absent[1])
    say("borrowed", absent[1])
    load(os.path.join(toolkit, absent[1]))
    load(name)
def attempt(index, name, last_turn):
    say(index, "?")
    faulthandler.dump_traceback_later(300, exit=True)
    try:
        load(name)
    except BaseException as error:
        say(index, "-%s: %s" % (type(error).__name__, error))
        # Later failures often follow from the first, so that one is explained. A machine may well have no driver.
        if last_turn and not shown and "libcuda.so.1" not in str(error):
            shown.append(name)
            traceback.print_exc()
        return False
    say(index, "+")
    return True
failed = [(index, name) for index, name in enumerate(names) if not attempt(index, name, not os.path.isabs(name))]
for index, name in failed:
    if os.path.isabs(name):
        attempt(index, name, True)
sys.stderr.flush()
os._exit(0)
)py";

// Why Python ended in the middle of an import.
std::string sudden_end_of(const Finished& python) {
  if (python.output.find("Timeout (") != std::string::npos) return "it hung, and was stopped";
  constexpr int kSignalled = 128;
  for (const auto& [number, name] :
       {std::pair{SIGSEGV, "SIGSEGV"}, {SIGABRT, "SIGABRT"}, {SIGILL, "SIGILL"}, {SIGFPE, "SIGFPE"}}) {
    if (python.status == kSignalled + number)
      return "Python crashed with signal " + std::to_string(number) + " (" + name + ")";
  }
  if (python.status > kSignalled && python.status < 2 * kSignalled)
    return "Python was ended by signal " + std::to_string(python.status - kSignalled);
  // Windows' exception codes are known in hexadecimal.
  std::ostringstream status;
  status << std::showbase << (python.status < 0 ? std::hex : std::dec) << static_cast<unsigned>(python.status);
  return "Python ended with status " + status.str();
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

void try_parts(Inspection& inspection, const Overlay& overlay, bool import_torch_first,
               const fs::path& toolkit_libraries) {
  Command command = {to_utf8(overlay.interpreter()), "-I", "-X", "faulthandler", "-c", kTryEach,
                     to_utf8(toolkit_libraries)};
  if (import_torch_first) command.emplace_back("torch");
  size_t index = import_torch_first ? 1 : 0;
  for (const Part& module : inspection.modules) command.push_back(module.name);
  for (const Part& library : inspection.libraries)
    command.push_back(to_utf8(overlay.packages() / path_from_utf8(library.name)));

  const Finished tried = overlay.run(command);
  inspection.borrowed = facts_in(tried.output, "borrowed");
  for (std::vector<Part>* parts : {&inspection.modules, &inspection.libraries}) {
    for (Part& part : *parts) {
      const std::vector<std::string> words = facts_in(tried.output, std::to_string(index++));
      part.was_tried = !words.empty();
      if (part.was_tried) part.failure = words.back() == "?" ? sudden_end_of(tried) : words.back().substr(1);
    }
  }
  if (tried.status != 0 && facts_in(tried.output, import_torch_first ? "1" : "0").empty()) {
    inspection.notes.push_back("before the wheel was reached, " + sudden_end_of(tried));
  }
  for (const std::string& piece : split(tried.output, std::string(1, '\0'))) {
    if (!piece.starts_with("opsmith-")) inspection.output += piece;
  }
}

}  // namespace

bool is_library(const fs::path& file) {
  const std::string name = to_utf8(file.filename());
  return is_shared_library(name) || name.ends_with(".pyd") || name.ends_with(".dll");
}

Inspection inspect_wheel(const fs::path& wheel, const Overlay& overlay, bool import_torch_first,
                         const fs::path& toolkit_libraries) {
  const Finished installed =
      overlay.run(overlay.pip_install({"--no-deps", "--no-index", "--ignore-installed", "--", file_url(wheel)}));
  if (installed.status != 0) throw Error(to_utf8(wheel) + " does not install:\n" + gist_of(installed));
  const std::string file_name = to_utf8(wheel.filename());
  Inspection inspection = contents_of(overlay.packages(), distribution_name(file_name.substr(0, file_name.find('-'))));

  const Finished completed = overlay.run(overlay.pip_install({"--", file_url(wheel)}));
  if (completed.status != 0) {
    inspection.notes.push_back("what the wheel requires could not be installed beside it:\n" + gist_of(completed));
  }
  try_parts(inspection, overlay, import_torch_first, toolkit_libraries);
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
