#include "build/toolchains.hpp"

#include <map>
#include <set>

#include "base/text.hpp"
#include "build/run.hpp"
#include "build/trial.hpp"
#include "os/environment.hpp"
#include "probe/compilers.hpp"
#include "resolve/target.hpp"

namespace opsmith {

Needs needs_of(const Manifest& op, Backend backend, const GpuTarget& target, const Platform& platform,
               const std::string& nvcc_flags) {
  const Recipe& recipe = op.backends.at(backend);
  return {platform, backend == Backend::kCuda, target, recipe.libraries,
          allows_any_host_compiler(join(recipe.flags, " ") + " " + nvcc_flags)};
}

void build_with_best_toolchain(const Folders& folders, const Manifest& op, Backend backend, const Platform& platform,
                               const GpuTarget& target, const Observer& observer,
                               const std::function<void(const Toolchain&)>& build) {
  const Needs needs =
      needs_of(op, backend, target, platform,
               environment_variable("NVCC_PREPEND_FLAGS") + " " + environment_variable("NVCC_APPEND_FLAGS"));
  for (const std::string& note : target.notes) observer.tell("note: " + note);
  Trials trials(folders, observer);
  std::set<std::string> told;
  const auto attempt = [&](const Toolchain& toolchain) -> std::string {
    for (const std::string& note : toolchain.notes) {
      if (told.insert(note).second) observer.tell("note: " + note);
    }
    try {
      build(toolchain);
      return {};
    } catch (const CompileError&) {
      std::string fault = trials.run(toolchain, needs);
      if (fault.empty()) throw;
      return fault;
    }
  };
  if (is_foreign(platform)) {
    resolve_cross(probe_cross_compilers(triples_of(platform), kProbePatience), needs, attempt);
    return;
  }
  if (needs.cuda) {
    resolve(probe_tools(Search::kCompilersAndToolkits, folders.site_folders), needs, attempt);
    return;
  }
  // Asking every compiler can cost as much as building a small op, and the first one nearly always works.
  std::map<Command, std::string> faults;
  const auto attempt_once = [&](const Toolchain& toolchain) {
    const Command& compiler = toolchain.compiler.command;
    return faults.contains(compiler) ? faults[compiler] : faults.emplace(compiler, attempt(toolchain)).first->second;
  };
  try {
    resolve(probe_tools(Search::kFirstCompilers), needs, attempt_once);
  } catch (const NoToolchain&) {
    resolve(probe_tools(Search::kCompilers), needs, attempt_once);
  }
}

}  // namespace opsmith
