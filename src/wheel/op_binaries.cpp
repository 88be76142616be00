#include "wheel/op_binaries.hpp"

#include <algorithm>

#include "base/elf.hpp"
#include "base/text.hpp"
#include "build/entry.hpp"
#include "build/run.hpp"
#include "build/scratch.hpp"
#include "build/toolchains.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "wheel/platform_tag.hpp"
#include "wheel/portable.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// The oldest's PTX serves every GPU in between, such as the Jetsons, and the newest's those to come.
ArchitectureList list_for_others(int min_capability) {
  constexpr int kCommon[] = {75, 80, 86, 89, 90, 100, 120};
  ArchitectureList list{.listed = {{std::max(min_capability, kCommon[0])}}};
  for (const int capability : kCommon) {
    if (capability > min_capability) list.listed.push_back({capability});
  }
  for (const int capability : {list.listed.front().capability, list.listed.back().capability}) {
    list.listed.push_back({capability, '\0', true});
  }
  sort_and_merge(list.listed);
  return list;
}

GpuTarget target_for_others(const ArchitectureList& asked, int min_capability) {
  if (!asked.empty()) return target_list(asked, asked.native ? probe_driver() : Driver(), min_capability);
  const std::string variable = environment_variable("TORCH_CUDA_ARCH_LIST");
  GpuTarget target = variable.empty() ? target_list(list_for_others(min_capability), {}, min_capability)
                                      : default_target({}, variable, min_capability);
  target.notes.push_back("with no --arch, the wheel is for " +
                         std::string(variable.empty() ? "the common GPUs: " : "TORCH_CUDA_ARCH_LIST: ") +
                         describe(target));
  return target;
}

void warn_of_paths(const fs::path& file, const std::string& content, const Manifest& op, const Observer& observer) {
  const std::string name = "warning: " + to_utf8(file.filename());
  if (const std::vector<std::string> folders = read_elf_links({name, content}).fixed_run_path; !folders.empty()) {
    observer.tell(name + " looks for libraries in " + join(folders, ", ") + ", which other machines may lack");
  } else if (content.find(ScratchFolder::kPrefix) != content.npos ||
             content.find(to_utf8(op.folder / "")) != content.npos) {
    observer.tell(name + " records this build's folders, as -lineinfo and -G make it do, so another build will differ");
  }
}

// An entry has the library and its own dependencies laid out as they must be to load.
OpBinaries collect(const fs::path& folder, const Manifest& op, const Observer& observer) {
  const std::optional<Entry> entry = read_entry(folder);
  if (!entry) throw Error("cannot read back the library in " + to_utf8(folder));
  const std::string home = std::string(name_of(entry->backend)) + "/";
  OpBinaries binaries{.glibc_minor = entry->glibc_minor};
  const auto add = [&](const std::string& name) {
    const fs::path file = folder / path_from_utf8(name);
    binaries.files.push_back({home + name, read_file(file), true});
    warn_of_paths(file, binaries.files.back().content, op, observer);
  };
  add(to_utf8(entry->library.filename()));
  for (const std::string& name : entry->own_libraries) add(kOwnFolder + ("/" + name));
  binaries.record = {binaries.files[0].name, outside_needs(binaries.files),
                     op.backends.at(entry->backend).min_capability, entry->toolkit_version, entry->architectures};
  return binaries;
}

}  // namespace

OpBinaries build_binaries(const Folders& folders, const Manifest& op, const Request& request,
                          const Observer& observer) {
  const Backend backend = request.backend;
  const Blueprint blueprint = make_blueprint(folders, op, backend, request.platform);
  const Recipe& recipe = op.backends.at(backend);
  const GpuTarget target =
      backend == Backend::kCuda ? target_for_others(request.architectures, recipe.min_capability) : GpuTarget();
  for (const std::string& flag : recipe.flags) {
    if (flag.find("-march=native") == flag.npos && flag.find("-mcpu=native") == flag.npos) continue;
    observer.tell("warning: with " + flag + ", the op may crash on other processors; simd_sources is the safe way");
  }
  OpBinaries binaries;
  build_with_best_toolchain(folders, op, backend, request.platform, target, observer, [&](const Toolchain& toolchain) {
    const ScratchFolder scratch(scratch_parent(temporary_folders()[0], backend));
    const Plan plan = portable(make_plan(blueprint, toolchain, scratch.path()), blueprint, toolchain);
    run_plan(plan, op.name + " (" + name_of(backend) + ")", job_limit(), observer);
    write_entry(scratch.path() / "entry", plan.library, op.name, backend, toolchain, plan.dependencies);
    binaries = collect(scratch.path() / "entry", op, observer);
  });
  return binaries;
}

}  // namespace opsmith
