#include "build/trial.hpp"

#include <algorithm>
#include <chrono>

#include "base/text.hpp"
#include "build/content_key.hpp"
#include "build/files_read.hpp"
#include "build/flag_paths.hpp"
#include "build/plan.hpp"
#include "build/run.hpp"
#include "build/scratch.hpp"
#include "build/trial_record.hpp"
#include "build/trust.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// A trial takes a few seconds for one architecture, and far longer from a cold network disk.
constexpr std::chrono::seconds kPatience{60};
constexpr const char* kHung = "the trial compile did not end in time";
constexpr size_t kLongestLine = 300;

Blueprint trial_blueprint(const Folders& folders, const Needs& needs, const std::vector<std::string>& libraries = {}) {
  const Backend backend = needs.cuda ? Backend::kCuda : Backend::kCpu;
  Manifest trial = read_manifest(folders.ops / "common" / "trial");
  if (needs.cuda && needs.any_host_compiler) trial.backends[backend].flags.emplace_back("-allow-unsupported-compiler");
  trial.backends[backend].libraries = libraries;
  return make_blueprint(folders, trial, backend, needs.platform);
}

std::string question_of(const Blueprint& blueprint, const Toolchain& toolchain) {
  std::vector<std::string> parts = toolchain.compiler.command;
  parts.insert(parts.end(), {content_key(blueprint), toolchain.compiler.version, describe(toolchain),
                             std::to_string(toolchain.compiler.libstdcxx), to_utf8(toolchain.toolkit.nvcc)});
  for (const char* variable :
       {"NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"}) {
    parts.push_back(environment_variable(variable));
  }
  // cl lists no headers for the record to rest on, but these name the version of each set.
  if (toolchain.compiler.family == "msvc") {
    for (const char* name : {"INCLUDE", "LIB", "CL", "_CL_"}) {
      const auto found = toolchain.compiler.variables.find(name);
      parts.push_back(found == toolchain.compiler.variables.end() ? environment_variable(name) : found->second);
    }
  }
  for (const char* helper : {"as", "ld"}) parts.push_back(to_utf8(find_program(helper).value_or(fs::path())));
  return join(parts, "\n");
}

// Empty if the cache is not to be trusted.
fs::path place_for_records(const Folders& folders) try {
  if (!folders.cache.empty()) require_trusted(folders, folders.cache);
  return folders.cache;
} catch (const Error&) {
  return {};
}

// A missing file or a full disk can be mended with no change to any file that was read. An error inside one cannot.
bool will_recur(const std::string& error, const std::set<std::string>& files) {
  return std::any_of(files.begin(), files.end(), [&](const std::string& file) { return error.starts_with(file); });
}

}  // namespace

std::string Trials::run(const Toolchain& toolchain, const Needs& needs) {
  if (hung_toolkits_.contains(toolchain.toolkit.nvcc)) return kHung;
  const Blueprint blueprint = trial_blueprint(folders_, needs);
  const TrialRecord record(place_for_records(folders_), question_of(blueprint, toolchain));
  if (std::optional<std::string> outcome = record.read()) return *outcome;
  const Attempt made = attempt(blueprint, toolchain);
  if (!made.lasts_with.empty()) record.write(made.outcome, made.lasts_with);
  return made.outcome;
}

std::string Trials::link(const Toolchain& toolchain, const Needs& needs, const Blueprint& op) {
  Blueprint blueprint = trial_blueprint(folders_, needs, op.libraries);
  for (const fs::path& folder : paths_in_flags(op).library_folders) {
    blueprint.link_flags.push_back("-L" + to_utf8(op.folder / folder));
  }
  return attempt(blueprint, toolchain).outcome;
}

Trials::Attempt Trials::attempt(const Blueprint& blueprint, const Toolchain& toolchain) {
  observer_.tell("trying " + describe(toolchain));
  const ScratchFolder scratch(scratch_parent(temporary_folders().front(), blueprint.backend));
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  const auto is_late = [&] { return std::chrono::steady_clock::now() > deadline; };
  const Observer quiet{.cancelled = [&] { return (observer_.cancelled && observer_.cancelled()) || is_late(); }};
  std::string error;
  try {
    run_plan(make_plan(blueprint, toolchain, scratch.path()), "the trial", job_limit(), quiet);
  } catch (const CompileError& failure) {
    error = first_error(failure.output());
  } catch (const Error&) {
    if (!is_late()) throw;
    if (blueprint.backend == Backend::kCuda) hung_toolkits_.insert(toolchain.toolkit.nvcc);
    return {kHung};
  }

  std::set<std::string> files = files_compiled(scratch.path());
  const std::string outcome = error.empty() ? "" : "the trial compile failed: " + error;
  if (!error.empty() && !will_recur(error, files)) return {outcome};
  files.insert(
      {toolchain.compiler.command[0], to_utf8(toolchain.toolkit.nvcc), to_utf8(toolchain.toolkit.static_runtime)});
  return {outcome, files};
}

std::string first_error(const std::string& output) {
  const std::vector<std::string> lines = split(output, "\r\n");
  if (lines.empty()) return "it printed nothing";
  const auto names_a_fault = [](const std::string& line) {
    constexpr std::string_view kWords[] = {"error:", "error :", ": error ", "error D",
                                           "Error:", "fatal",   "cannot",   "undefined reference"};
    return std::any_of(std::begin(kWords), std::end(kWords),
                       [&](std::string_view word) { return line.find(word) != std::string::npos; });
  };
  const auto found = std::find_if(lines.begin(), lines.end(), names_a_fault);
  return (found == lines.end() ? lines.front() : *found).substr(0, kLongestLine);
}

}  // namespace opsmith
