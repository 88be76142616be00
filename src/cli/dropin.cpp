// `opsmith enable` and `opsmith disable`.
#include "probe/dropin.hpp"

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "probe/python.hpp"

namespace opsmith::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEnableDetails =
    R"(Makes DeepSpeed use opsmith's ops in every new process of one Python environment, launched ranks included. It writes
one file, opsmith_deepspeed.pth, into site-packages, and edits none of DeepSpeed's. The file outlasts an upgrade of
opsmith, and goes when opsmith is uninstalled.

  --python EXE  that interpreter's environment, in place of the one that opsmith runs in)";

constexpr std::string_view kDisableDetails =
    R"(Removes the file that `opsmith enable` wrote. Processes that are running keep the drop-in.

  --python EXE  that interpreter's environment, in place of the one that opsmith runs in)";

Python chosen_python(const Arguments& arguments) {
  if (!arguments.operands().empty()) {
    throw UsageError("\"" + arguments.operands()[0] + "\" is not an option; --python names an interpreter");
  }
  // An unset shell variable must not switch some other environment.
  if (arguments.value("--python") == "") throw UsageError("--python needs a value");
  Python python = probe_python(arguments.value("--python").value_or(""), kProbePatience);
  if (python.version.empty()) {
    throw Error((python.executable.empty() ? "" : to_utf8(python.executable) + ": ") + python.problem +
                "\n  fix: name a working Python with --python");
  }
  return python;
}

Dropin dropin_at_next_start(const Python& python) {
  const Python again = probe_python(to_utf8(python.executable), kProbePatience);
  return again.dropin.value_or(Dropin{.problem = again.problem});
}

void write_dropin_file(const fs::path& file, const std::string& content) try {
  make_folders(file.parent_path());
  replace_file(file, content);
} catch (const Error& error) {
  throw Error(std::string(error.what()) + "\n  fix: run this as a user who can write to " +
              to_utf8(file.parent_path()) + ", or use a virtual environment of your own");
}

// False if it was not there.
bool remove_dropin_file(const fs::path& file) {
  std::error_code error;
  if (!fs::exists(fs::symlink_status(file, error))) return false;
  fs::remove(file, error);
  if (!error) return true;
  throw Error("cannot remove " + to_utf8(file) + ": " + error.message() +
              "\n  fix: run this as a user who can write to " + to_utf8(file.parent_path()));
}

ExitStatus enable(const Arguments& arguments) {
  const Python python = chosen_python(arguments);
  const std::string name = to_utf8(python.executable);
  const DropinPlaces places = probe_dropin_places(python.executable);
  if (!places.import_problem.empty()) {
    throw Error(name + " cannot import opsmith.deepspeed: " + places.import_problem +
                "\n  fix: install this opsmith's wheel or checkout in that Python, or name another with --python");
  }
  const std::string before = read_if_there(places.target);
  const std::string content = dropin_file_content(places.target.parent_path());
  const bool changes = before != content;
  if (changes) write_dropin_file(places.target, content);

  if (const Dropin dropin = dropin_at_next_start(python); !dropin.on) {
    if (before.empty()) remove_dropin_file(places.target);
    throw Error("the drop-in does not start in " + name + ": " +
                (dropin.problem.empty() ? "it does not read " + to_utf8(places.target) : dropin.problem) +
                "\n  fix: install opsmith's wheel or checkout again in that Python; if it still fails, send in "
                "opsmith report --markdown");
  }
  const char* deed = !changes ? "kept " : before.empty() ? "wrote " : "rewrote ";
  print_result(deed + to_utf8(places.target));
  print_result("the DeepSpeed drop-in is " + std::string(changes ? "on" : "already on") + " for " + name);
  return ExitStatus::kDone;
}

ExitStatus disable(const Arguments& arguments) {
  const Python python = chosen_python(arguments);
  const std::string name = to_utf8(python.executable);
  bool changes = false;
  for (const fs::path& file : probe_dropin_places(python.executable).its_own) {
    if (!remove_dropin_file(file)) continue;
    print_result("removed " + to_utf8(file));
    changes = true;
  }
  if (const Dropin dropin = dropin_at_next_start(python); !dropin.file.empty()) {
    throw Error(name + " also reads " + to_utf8(dropin.file) + ", which belongs to another environment" +
                "\n  fix: run opsmith disable --python with that environment's Python, or remove the file");
  }
  print_result("the DeepSpeed drop-in is " + std::string(changes ? "off" : "already off") + " for " + name);
  return ExitStatus::kDone;
}

}  // namespace

Subcommand enable_command() {
  return {.name = "enable",
          .synopsis = "[--python EXE]",
          .summary = "switch the DeepSpeed drop-in on for this Python environment",
          .details = kEnableDetails,
          .options = {{"--python", true}},
          .run = enable};
}

Subcommand disable_command() {
  return {.name = "disable",
          .synopsis = "[--python EXE]",
          .summary = "switch it off",
          .details = kDisableDetails,
          .options = {{"--python", true}},
          .run = disable};
}

}  // namespace opsmith::cli
