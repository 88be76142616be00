#include "build/provide.hpp"

#include <algorithm>

#include "build/cache.hpp"
#include "build/content_key.hpp"
#include "build/plan.hpp"
#include "build/run.hpp"
#include "os/environment.hpp"
#include "os/error.hpp"
#include "os/files.hpp"
#include "os/text.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

std::vector<Architecture> architectures_from_environment() {
  try {
    return parse_architectures(environment_variable("TORCH_CUDA_ARCH_LIST"));
  } catch (const Error& error) {
    throw Error(std::string("TORCH_CUDA_ARCH_LIST: ") + error.what());
  }
}

GpuTarget choose_target(const Request& request, int min_capability) {
  if (request.backend == Backend::kCpu) return {};
  if (!request.architectures.empty()) return target_architectures(request.architectures, min_capability);
  const Driver driver = probe_driver();
  if (driver.gpus.empty() && !request.device) {
    const std::vector<Architecture> listed = architectures_from_environment();
    if (!listed.empty()) return target_architectures(listed, min_capability);
  }
  return target_gpus(driver, request.device, min_capability);
}

Toolchain choose_toolchain(Backend backend, const GpuTarget& target) {
  if (backend == Backend::kCpu) return resolve_cpu(probe_tools(Search::kCompilers).compilers);
  const Tools tools = probe_tools(Search::kCompilersAndToolkits);
  return resolve_cuda(tools.compilers, tools.toolkits, target);
}

// In the slot where possible, because the next build clears away there what a killed one left.
fs::path scratch_parent(const fs::path& slot_folder, Backend backend) {
  if (backend == Backend::kCpu) return slot_folder;
  std::vector<fs::path> choices = temporary_folders();
  choices.insert(choices.begin(), slot_folder);
  for (const fs::path& choice : choices) {
    std::error_code error;
    if (fs::path real = fs::canonical(choice, error); !error && is_plain_path(real)) return real;
  }
  throw Error("nvcc needs a scratch folder whose path has only letters, digits and ._-+\n  fix: set TMPDIR to one");
}

Entry build(const Blueprint& blueprint, const Slot& slot, const GpuTarget& target, const SlotWriter& writer,
            const Observer& observer) {
  const Toolchain toolchain = choose_toolchain(slot.backend, target);
  for (const std::string& candidate : toolchain.turned_down) observer.tell("note: not using " + candidate);

  std::vector<std::string> details = names_of(toolchain.architectures);
  details.insert(details.begin(), name_of(slot.backend));
  const std::string title = slot.op + " (" + join(details, " ") + ")";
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
  const auto look_up = [&] { return find_entry({folders.prebuilt, folders.cache}, slot, target, glibc_minor()); };
  if (const auto hit = look_up()) return {hit->library, hit->architectures, false};

  const SlotWriter writer(folders.cache, slot, observer);
  if (const auto built_meanwhile = look_up()) return {built_meanwhile->library, built_meanwhile->architectures, false};
  const Entry entry = build(blueprint, slot, target, writer, observer);
  return {entry.library, entry.architectures, true};
} catch (const fs::filesystem_error& error) {
  throw Error("cannot build " + op.name + ": " + to_utf8(error.path1()) + ": " + error.code().message());
}

}  // namespace opsmith
