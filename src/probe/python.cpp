#include "probe/python.hpp"

#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "probe/dropin.hpp"
#include "probe/torch_files.hpp"

namespace opsmith {
namespace {

// Start-up code may print anything, so each fact follows a NUL and a mark. This runs under any version of Python, and
// leaves at once, without waiting for threads or exit handlers.
constexpr const char* kScript = R"(
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import os
facts = [("executable", sys.executable or ""), ("version", sys.version.split()[0])]
facts.append(("dropin", getattr(sys, "_opsmith_dropin", "")))
standard = os.path.dirname(os.__file__)
for folder in sys.path:
    if os.path.isdir(folder) and folder != standard and os.path.basename(folder) not in ("lib-dynload", "DLLs"):
        facts.append(("site", os.path.abspath(folder)))
try:
    from importlib.util import find_spec
    facts.append(("torch", list(find_spec("torch").submodule_search_locations)[0]))
except Exception:
    pass
encode = getattr(os, "fsencode", str)
os.write(1, encode("".join("\0opsmith-%s=%s\0" % fact for fact in facts)))
os._exit(0)
)";

std::string default_name() {
  if (std::string own = environment_variable("OPSMITH_PYTHON"); !own.empty()) return own;
  // There python3 is seldom more than a signpost to the Microsoft Store.
  if (host_platform().system == "windows") return "python";
  return find_program("python3") || !find_program("python") ? "python3" : "python";
}

// Python goes on after an error in a .pth file or in sitecustomize. Empty if there was none.
std::string start_up_error(const std::string& output) {
  std::vector<std::string> lines;
  for (const std::string& line : split(output.substr(0, output.find('\0')), "\r\n")) {
    const bool names_the_place = line.starts_with("Error ") || line.starts_with("Fatal Python error");
    const std::string first_word = line.substr(0, line.find_first_of(" :"));
    const bool names_the_error = first_word.ends_with("Error") || first_word.ends_with("Exception");
    if ((names_the_place || names_the_error) && lines.size() < 2) lines.push_back(line);
  }
  return join(lines, " ");
}

// A .pth file in a folder that is only on PYTHONPATH is never read, so the mark in `sys` decides.
Dropin dropin_of(const std::string& output, const std::vector<std::filesystem::path>& site_folders) {
  const std::string outcome = join(facts_in(output, "dropin"), " ");
  if (outcome.empty()) return {};
  Dropin dropin{.problem = outcome == "on" ? "" : outcome, .on = outcome == "on"};
  for (const std::filesystem::path& site : site_folders) {
    if (dropin.file.empty() && is_file(site / kDropinFileName)) dropin.file = site / kDropinFileName;
  }
  return dropin;
}

}  // namespace

std::vector<std::string> facts_in(const std::string& output, const std::string& name) {
  const std::string mark = "opsmith-" + name + "=";
  std::vector<std::string> values;
  for (const std::string& piece : split(output, std::string(1, '\0'))) {
    if (piece.starts_with(mark) && piece.size() > mark.size()) values.push_back(piece.substr(mark.size()));
  }
  return values;
}

Python probe_python(const std::string& name, std::chrono::milliseconds patience) {
  const std::string wanted = name.empty() ? default_name() : name;
  const auto program = find_program(wanted);
  if (!program) return {.problem = "there is no program " + wanted};

  Python python{.executable = *program};
  const Answer answer = ask_all({{to_utf8(*program), "-c", kScript}}, patience)[0];
  const std::string error = start_up_error(answer.output);
  for (const std::string& version : facts_in(answer.output, "version")) python.version = version;
  if (python.version.empty()) {
    const std::string failure = answer.failure.empty() ? "does not answer as Python" : answer.failure;
    python.problem = "it " + (error.empty() ? failure : "cannot start: " + error);
    return python;
  }
  if (!error.empty()) python.problem = "it starts with an error: " + error;
  for (const std::string& file : facts_in(answer.output, "executable")) python.executable = path_from_utf8(file);
  for (const std::string& site : facts_in(answer.output, "site")) python.site_folders.push_back(path_from_utf8(site));
  for (const std::string& torch : facts_in(answer.output, "torch")) python.torch = read_torch(path_from_utf8(torch));
  python.deepspeed = deepspeed_version(python.site_folders);
  python.dropin = dropin_of(answer.output, python.site_folders);
  return python;
}

}  // namespace opsmith
