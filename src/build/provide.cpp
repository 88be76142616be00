#include "build/provide.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/cache.hpp"
#include "build/compile_commands.hpp"
#include "build/content_key.hpp"
#include "build/failure_note.hpp"
#include "build/installed.hpp"
#include "build/plan.hpp"
#include "build/run.hpp"
#include "build/scratch.hpp"
#include "build/shortfall.hpp"
#include "build/toolchains.hpp"
#include "build/trust.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/user_path.hpp"
#include "probe/python.hpp"
#include "resolve/deepspeed_names.hpp"
#include "resolve/feature_cap.hpp"
#include "resolve/target.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

GpuTarget choose_target(const Request& request, int min_capability) {
  if (request.backend == Backend::kCpu) return {};
  const ArchitectureList& list = request.architectures;
  if (!list.empty()) return target_list(list, list.native ? probe_driver() : Driver(), min_capability);
  if (request.device) return target_gpus(probe_driver(), request.device, min_capability);
  return default_target(probe_driver(), environment_variable("TORCH_CUDA_ARCH_LIST"), min_capability);
}

Entry build(const Blueprint& blueprint, const Slot& slot, const Toolchain& toolchain, const SlotWriter& writer,
            const Observer& observer) {
  std::vector<std::string> details = names_of(toolchain.architectures);
  details.insert(details.begin(), name_of(slot.backend));
  if (slot.foreign) details.push_back(name_of(blueprint.platform));
  const std::string title = slot.op + " (" + join(details, " ") + ")";
  // In the slot where possible, because the next build clears away there what a killed one left.
  const ScratchFolder scratch(scratch_parent(writer.folder(), slot.backend));
  const Plan plan = make_plan(blueprint, toolchain, scratch.path());
  const fs::file_time_type start = fs::file_time_type::clock::now();
  const FilesRead read = run_plan(plan, title, job_limit(), observer);

  if (content_key(blueprint) != slot.key) {
    throw Error("the sources of " + slot.op + " changed while it was being built\n  fix: build it again");
  }
  const std::string inputs = blueprint.records_inputs ? record_inputs(blueprint, toolchain, read, start) : "";
  return writer.publish(plan.library, toolchain, plan.dependencies, inputs);
}

Provided provided_by(const Entry& entry, bool built) { return {entry.library, entry.architectures, built}; }

// Waits for its turn at the slot. Whoever had it before may have built the library, or failed to.
Provided build_in_turn(const Folders& folders, const Manifest& op, const Blueprint& blueprint, const Slot& slot,
                       const GpuTarget& target, const Observer& observer) {
  const fs::path slot_folder = folder_of(folders.cache, slot);
  if (!folders.cache.empty()) require_trusted(folders, slot_folder);
  const FailureNote failure(slot_folder, target);
  const SlotWriter writer(folders.cache, slot, observer);
  // Again, now that it exists: in a folder such as /tmp, another user may have made it first.
  require_trusted(folders, slot_folder);
  if (const auto entry = find_trusted_entry(folders, slot, target)) return provided_by(*entry, false);
  failure.throw_if_new();

  Provided provided;
  bool refused = false;  // by the last compiler tried, so that the others would fare no better
  const auto attempt = [&](const Toolchain& toolchain) {
    refused = false;
    if (const auto entry = find_trusted_entry(folders, slot, settled(target, toolchain))) {
      provided = provided_by(*entry, false);
      return;
    }
    // First, since an editor is most wanted when the sources do not compile.
    if (!slot.foreign) write_compile_commands(folders, blueprint, toolchain);
    try {
      provided = provided_by(build(blueprint, slot, toolchain, writer, observer), true);
    } catch (const CompileError&) {
      refused = true;
      throw;
    }
  };
  try {
    build_with_best_toolchain(folders, op, slot.backend, blueprint.platform, target, observer, attempt);
  } catch (const Error& error) {
    observer.stop_if_cancelled();
    if (refused && content_key(blueprint) == slot.key) failure.leave(error.what());
    throw;
  }
  failure.remove();
  return provided;
}

Provided provide_from_sources(const Folders& folders, const Manifest& op, const Request& request,
                              const Observer& observer) {
  const Blueprint uncapped = make_blueprint(folders, op, request.backend, request.platform);
  const bool foreign = is_foreign(request.platform);
  if (foreign && request.backend == Backend::kCuda) {
    const std::string there = name_of(request.platform);
    throw Error("cannot build " + op.name + " (cuda) for " + there +
                ": a CUDA back end is built on its own kind of machine" + "\n  fix: build it on " + there +
                ", which needs no GPU with --arch; or use --backend cpu");
  }
  const GpuTarget target = choose_target(request, op.backends.at(request.backend).min_capability);
  const int cap =
      request.backend == Backend::kCuda ? feature_cap(environment_variable(kFeatureCapVariable), target) : 0;
  const Blueprint blueprint = with_feature_cap(uncapped, cap);
  const Slot slot = slot_of(op.name, blueprint);
  if (const auto entry = find_trusted_entry(folders, slot, target)) return provided_by(*entry, false);
  if (const std::string note = failure_at_install(folders, op, request.backend); !note.empty()) {
    observer.tell("note: " + note);
  }
  try {
    return build_in_turn(folders, op, blueprint, slot, target, observer);
  } catch (const NoToolchain& error) {
    throw NoToolchain(with_packaged_code(error.what(), folders, op.name, target));
  }
}

Provided provide_installed(const Folders& folders, const Manifest& op, const Request& request,
                           const Observer& observer) {
  const auto recipe = op.backends.find(request.backend);
  if (recipe == op.backends.end()) {
    throw Error("the wheel of " + op.name + " has no " + name_of(request.backend) + " back end");
  }
  const GpuTarget target = choose_target(request, recipe->second.min_capability);
  const InstalledLibrary library = find_installed_library(op, request.backend, request.platform, target);
  if (!library.file.empty()) return {library.file, library.architectures};
  try {
    return provide_from_sources(folders, sources_of(op), request, observer);
  } catch (const Error& error) {
    throw Error(library.lack + "\n  " + error.what());
  }
}

// Empty if only a wheel can have brought that op.
fs::path folder_meant(const Folders& folders, const std::string& name_or_folder) {
  const std::vector<std::string> names = bundled_ops(folders);
  fs::path path = path_from_utf8(expand_home(name_or_folder));
  if (std::find(names.begin(), names.end(), name_or_folder) != names.end()) return folders.ops / path;
  std::error_code ignored;
  if (!path.empty() && fs::exists(fs::symlink_status(path / kManifestName, ignored))) return path;
  const std::string own = own_op_name(name_or_folder);
  return own == name_or_folder ? fs::path() : folders.ops / own;
}

}  // namespace

std::vector<std::string> bundled_ops(const Folders& folders) {
  std::vector<std::string> names;
  for (const fs::path& folder : list_folder(folders.ops)) {
    if (is_file(folder / kManifestName)) names.push_back(to_utf8(folder.filename()));
  }
  return names;
}

Manifest find_op(const Folders& folders, const std::string& name_or_folder) {
  if (const fs::path folder = folder_meant(folders, name_or_folder); !folder.empty()) return read_manifest(folder);
  if (std::optional<Manifest> op = find_installed_op(folders, name_or_folder)) return std::move(*op);
  const std::vector<std::string> installed = installed_ops(folders);
  throw Error("\"" + name_or_folder + "\" is neither a bundled op nor a folder with an " + kManifestName +
              ", and no wheel has installed it\n  the bundled ops are: " + join(bundled_ops(folders), ", ") +
              (installed.empty() ? "" : "\n  the installed ops are: " + join(installed, ", ")));
}

std::vector<Manifest> find_ops(Folders folders, const std::vector<std::string>& names_or_folders,
                               const std::string& python) {
  std::vector<Manifest> ops;
  for (const std::string& name : names_or_folders) {
    if (folders.site_folders.empty() && folder_meant(folders, name).empty()) {
      folders.site_folders = probe_python(python, kProbePatience).site_folders;
    }
    Manifest op = find_op(folders, name);
    const auto is_same = [&](const Manifest& earlier) { return earlier.folder == op.folder; };
    if (std::none_of(ops.begin(), ops.end(), is_same)) ops.push_back(std::move(op));
  }
  return ops;
}

Provided provide(const Folders& folders, const Manifest& op, const Request& request, const Observer& observer) try {
  return (op.installed.empty() ? provide_from_sources : provide_installed)(folders, op, request, observer);
} catch (const fs::filesystem_error& error) {
  throw Error("cannot build " + op.name + ": " + to_utf8(error.path1()) + ": " + error.code().message());
}

}  // namespace opsmith
