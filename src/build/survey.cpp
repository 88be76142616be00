#include "build/survey.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/cache.hpp"
#include "build/installed.hpp"
#include "build/plan.hpp"
#include "build/run.hpp"
#include "build/shortfall.hpp"
#include "build/toolchains.hpp"
#include "build/trust.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr const char* kNoGpu = "; but there is no GPU here to run it";

// Only trying tells: permissions say nothing of a read-only mount, nor to root.
void require_writable(const fs::path& cache) try {
  if (cache.empty()) throw Error("there is no home folder");
  fs::path nearest = cache;
  for (std::error_code ignored; !fs::exists(nearest, ignored) && nearest.has_relative_path();)
    nearest = nearest.parent_path();
  const ScratchFolder attempt(nearest);
} catch (const Error& error) {
  throw Error(std::string("there is nowhere to keep built ops: ") + error.what() +
              "\n  fix: set OPSMITH_CACHE to a folder that you can write to");
}

const TrialOutcome* find_outcome(const std::vector<TrialOutcome>& outcomes, const Toolchain& toolchain) {
  const auto found = std::find_if(outcomes.begin(), outcomes.end(), [&](const TrialOutcome& outcome) {
    return outcome.compiler == toolchain.compiler.command && outcome.nvcc == to_utf8(toolchain.toolkit.nvcc) &&
           outcome.architectures == names_of(toolchain.architectures);
  });
  return found == outcomes.end() ? nullptr : &*found;
}

}  // namespace

void OpState::set_unavailable(const std::string& message) {
  constexpr std::string_view kFix = "\n  fix: ";
  const size_t at = message.rfind(kFix);
  status = Status::kUnavailable;
  reason = message.substr(0, at);
  fix = at == std::string::npos ? "" : message.substr(at + kFix.size());
}

Survey::Survey(Machine machine, const Folders& folders, const Observer& observer)
    : machine_(std::move(machine)), here_(Here{folders, Trials(folders, observer)}) {}

Survey::Survey(Machine machine, std::vector<TrialOutcome> trials)
    : machine_(std::move(machine)), outcomes_(std::move(trials)) {}

OpState Survey::state_of(const Manifest& op, Backend backend) {
  if (op.installed.empty()) return state_from_sources(op, backend);
  OpState state{op.name, backend};
  InstalledLibrary library;
  try {
    const GpuTarget target = target_of(op, backend);
    library = find_installed_library(op, backend, machine_.system.platform, target);
    if (library.file.empty()) {
      state = state_from_sources(sources_of(op), backend);
    } else {
      state = {op.name, backend, Status::kReady, "in its wheel", "", library.file, library.architectures, target.notes};
      if (backend == Backend::kCuda) state.reason += ", for " + join(names_of(library.architectures), " ");
      if (backend == Backend::kCuda && target.gpus.empty()) {
        state.status = Status::kBuildable;
        state.reason += kNoGpu;
      }
    }
  } catch (const std::runtime_error& error) {
    state.set_unavailable(error.what());
  }
  if (state.status == Status::kUnavailable && !library.lack.empty()) state.reason.insert(0, library.lack + "\n  ");
  if (state.status != Status::kUnavailable && !library.lack.empty()) state.notes.push_back(library.lack);
  return state;
}

GpuTarget Survey::target_of(const Manifest& op, Backend backend) const {
  if (backend == Backend::kCpu) return {};
  return default_target(machine_.driver, variable("TORCH_CUDA_ARCH_LIST"), op.backends.at(backend).min_capability);
}

OpState Survey::state_from_sources(const Manifest& op, Backend backend) {
  OpState state{op.name, backend};
  GpuTarget target;
  try {
    target = target_of(op, backend);
    state.notes = target.notes;
    if (const int cap = cap_for(backend, target); cap != 0)
      state.notes.push_back(kFeatureCapVariable + (" holds it to the code of " + name_of(Architecture{cap})));
    const bool has_device = backend == Backend::kCpu || !target.gpus.empty();
    if (has_device && find_library(op, target, state)) return state;
    if (here_) {
      if (std::string note = failure_at_install(here_->folders, op, backend); !note.empty()) {
        state.notes.push_back(std::move(note));
      }
      job_limit();  // which throws if MAX_JOBS would stop every build
      require_writable(here_->folders.cache);
      require_trusted(here_->folders, here_->folders.cache);
    }

    const Needs needs = needs_of(op, backend, target, machine_.system.platform, nvcc_flags());
    const Toolchain chosen =
        resolve(machine_.tools, needs, [&](const Toolchain& tried) { return try_out(tried, needs); });
    if (here_) {
      const Blueprint blueprint = make_blueprint(here_->folders, op, backend, needs.platform);
      make_plan(blueprint, chosen, {});  // which throws for flags that this compiler cannot be given
      require_libraries(chosen, needs, blueprint);
    }
    if (has_device || !find_library(op, settled(target, chosen), state)) state.reason = "with " + describe(chosen);
    if (find_outcome(outcomes_, chosen) == nullptr) state.reason += ", by versions alone: no trial is on record";
    if (!has_device) state.reason += kNoGpu;
    state.status = Status::kBuildable;
    state.architectures = chosen.architectures;
    state.notes.insert(state.notes.end(), chosen.notes.begin(), chosen.notes.end());
  } catch (const NoToolchain& error) {
    state.set_unavailable(here_ ? with_packaged_code(error.what(), here_->folders, op.name, target) : error.what());
  } catch (const std::runtime_error& error) {
    state.set_unavailable(error.what());
  }
  return state;
}

std::vector<PairVerdict> Survey::judge_pairs() {
  Needs needs{
      .platform = machine_.system.platform, .cuda = true, .any_host_compiler = allows_any_host_compiler(nvcc_flags())};
  try {
    needs.target = default_target(machine_.driver, variable("TORCH_CUDA_ARCH_LIST"), 0);
  } catch (const Error&) {
    constexpr int kInEveryToolkit = 80;
    needs.target.architectures = {{kInEveryToolkit}};
  }
  const Trial trial = [&](const Toolchain& tried) { return try_out(tried, needs); };
  std::vector<PairVerdict> verdicts;
  for (const Toolkit& toolkit : machine_.tools.toolkits) {
    for (const Compiler& compiler : machine_.tools.compilers) {
      if (!toolkit.problem.empty() || !compiler.problem.empty()) continue;
      verdicts.push_back({toolkit, compiler, verdict_on(toolkit, compiler, needs, trial)});
    }
  }
  return verdicts;
}

std::string Survey::variable(const std::string& name) const {
  const auto found = machine_.variables.find(name);
  return found == machine_.variables.end() ? "" : found->second;
}

int Survey::cap_for(Backend backend, const GpuTarget& target) const {
  return backend == Backend::kCuda ? feature_cap(variable(kFeatureCapVariable), target) : 0;
}

bool Survey::find_library(const Manifest& op, const GpuTarget& target, OpState& state) const {
  if (!here_) return false;
  const Folders& folders = here_->folders;
  const int cap = cap_for(state.backend, target);
  const Slot slot =
      slot_of(op.name, with_feature_cap(make_blueprint(folders, op, state.backend, host_platform()), cap));
  const auto entry = find_trusted_entry(folders, slot, target);
  if (!entry) return false;
  const bool in_package = to_utf8(entry->library).starts_with(to_utf8(folders.prebuilt));
  state.status = Status::kReady;
  state.reason = in_package ? "in the package" : "in the cache";
  if (!entry->architectures.empty()) state.reason += ", for " + join(names_of(entry->architectures), " ");
  state.library = entry->library;
  state.architectures = entry->architectures;
  return true;
}

void Survey::require_libraries(const Toolchain& toolchain, const Needs& needs, const Blueprint& op) {
  if (!here_ || op.libraries.empty()) return;
  const std::string problem = here_->trials.link(toolchain, needs, op);
  if (problem.empty()) return;
  throw Error("its libraries do not link\n  " + problem + "\n  fix: install the development packages of " +
              join(op.libraries, ", "));
}

std::string Survey::nvcc_flags() const { return variable("NVCC_PREPEND_FLAGS") + " " + variable("NVCC_APPEND_FLAGS"); }

std::string Survey::try_out(const Toolchain& toolchain, const Needs& needs) {
  if (const TrialOutcome* known = find_outcome(outcomes_, toolchain)) return known->problem;
  if (!here_) return {};
  const std::string problem = here_->trials.run(toolchain, needs);
  outcomes_.push_back(
      {toolchain.compiler.command, to_utf8(toolchain.toolkit.nvcc), names_of(toolchain.architectures), problem});
  return problem;
}

}  // namespace opsmith
