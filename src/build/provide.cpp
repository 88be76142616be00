#include "build/provide.hpp"

#include <algorithm>

#include "build/cache.hpp"
#include "build/content_key.hpp"
#include "build/plan.hpp"
#include "build/run.hpp"
#include "build/scratch.hpp"
#include "build/toolchains.hpp"
#include "os/environment.hpp"
#include "os/error.hpp"
#include "os/files.hpp"
#include "os/text.hpp"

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
  const std::string title = slot.op + " (" + join(details, " ") + ")";
  // In the slot where possible, because the next build clears away there what a killed one left.
  const ScratchFolder scratch(scratch_parent(writer.folder(), slot.backend));
  const Plan plan = make_plan(blueprint, toolchain, scratch.path());
  run_plan(plan, title, job_limit(), observer);

  if (content_key(blueprint) != slot.key) {
    throw Error("the sources of " + slot.op + " changed while it was being built\n  fix: build it again");
  }
  return writer.publish(plan.library, toolchain);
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
  const std::vector<std::string> names = bundled_ops(folders);
  const fs::path path = path_from_utf8(name_or_folder);
  if (std::find(names.begin(), names.end(), name_or_folder) != names.end()) return read_manifest(folders.ops / path);
  if (!path.empty() && is_file(path / kManifestName)) return read_manifest(path);
  throw Error("\"" + name_or_folder + "\" is neither a bundled op nor a folder with an " + kManifestName +
              "\n  the bundled ops are: " + join(names, ", "));
}

Provided provide(const Folders& folders, const Manifest& op, const Request& request, const Observer& observer) try {
  const Blueprint blueprint = make_blueprint(folders, op, request.backend, host_platform());
  const GpuTarget target = choose_target(request, op.backends.at(request.backend).min_capability);
  const Slot slot{op.name, request.backend, content_key(blueprint)};
  std::optional<Entry> entry;
  const auto look_up = [&](const GpuTarget& wanted) {
    entry = find_entry({folders.prebuilt, folders.cache}, slot, wanted, glibc_minor());
    return entry.has_value();
  };
  bool built = false;
  if (!look_up(target)) {
    const SlotWriter writer(folders.cache, slot, observer);
    if (!look_up(target)) {
      build_with_best_toolchain(folders, op, request.backend, target, observer, [&](const Toolchain& toolchain) {
        built = !look_up(settled(target, toolchain));
        if (built) entry = build(blueprint, slot, toolchain, writer, observer);
      });
    }
  }
  return {entry->library, entry->architectures, built};
} catch (const fs::filesystem_error& error) {
  throw Error("cannot build " + op.name + ": " + to_utf8(error.path1()) + ": " + error.code().message());
}

}  // namespace opsmith
