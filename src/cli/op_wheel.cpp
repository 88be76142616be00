#include "cli/op_wheel.hpp"

#include "base/text.hpp"
#include "cli/output.hpp"
#include "explain/explain.hpp"
#include "os/console.hpp"
#include "os/user_path.hpp"
#include "probe/python.hpp"
#include "wheel/op_wheel.hpp"
#include "wheel/project.hpp"

namespace opsmith::cli {

namespace fs = std::filesystem;

namespace {

void print_contents(const OpWheel& wheel) {
  Rows rows = {{"wheel", to_utf8(wheel.file)}, {"op", wheel.record.name}};
  for (const auto& [backend, held] : wheel.record.backends) {
    std::string text = held.library.empty() ? "built at first use" : held.library;
    if (!held.architectures.empty()) {
      text += "; " + join(names_of(held.architectures), " ") + " from CUDA " + cuda_version_name(held.toolkit_version);
    }
    if (!held.needs.empty()) text += "; needs " + join(held.needs, ", ");
    rows.push_back({name_of(backend), text});
  }
  rows.push_back({"sources", wheel.sources == 0 ? "none" : std::to_string(wheel.sources) + " files"});
  print_table(rows);
}

}  // namespace

Python python_for_wheels() {
  Python python = probe_python("", kProbePatience);
  if (!python.version.empty()) return python;
  throw Error("Python is needed to build a wheel, but " + python.problem +
              "\n  fix: put it on PATH, or set OPSMITH_PYTHON");
}

std::optional<fs::path> op_folder_in(const std::string& source) {
  const fs::path path = user_path(source);
  fs::path folder = path.filename() == kManifestName ? path.parent_path() : path;
  std::error_code ignored;
  if (!fs::exists(fs::symlink_status(folder / kManifestName, ignored))) return std::nullopt;
  if (folder != path || !is_python_project(folder)) return folder;
  print_progress("note: this is built as a Python project; for a wheel of the op alone, name its " +
                 std::string(kManifestName));
  return std::nullopt;
}

ExitStatus run_op_wheel(const fs::path& folder, const fs::path& out, const Arguments& arguments) {
  const Python python = python_for_wheels();
  const OpWheelRequest request{.out = out,
                               .python = python.executable,
                               .architectures = read_architectures(arguments),
                               .platform = read_target(arguments),
                               .cpu_only = arguments.has("--cpu"),
                               .with_sources = !arguments.has("--no-sources")};
  const Manifest op = read_manifest(folder);
  Folders folders = find_folders();
  if (!request.cpu_only && op.backends.contains(Backend::kCuda)) {
    folders.site_folders = python.site_folders;
  }
  const DeferredInterrupt interrupt;
  try {
    print_contents(make_op_wheel(folders, op, request, {print_progress, [&] { return interrupt.requested(); }}));
  } catch (const Error& error) {
    throw Error(explain::with_explanation(error.what()));
  }
  return ExitStatus::kDone;
}

}  // namespace opsmith::cli
