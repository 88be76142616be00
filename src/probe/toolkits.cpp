#include "probe/toolkits.hpp"

#include <algorithm>
#include <memory>
#include <span>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "probe/ordering.hpp"
#include "probe/toolkit_files.hpp"
#include "probe/toolkit_places.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr int kFirstToListGpuCode = 11020;

// Reads "Cuda compilation tools, release 12.8, V12.8.93". Gives 0 for other text.
int version_in(const std::string& banner) {
  constexpr std::string_view kLead = "release ";
  const size_t at = banner.find(kLead);
  const auto version = at == std::string::npos ? std::nullopt : parse_version(banner.substr(at + kLead.size()));
  return version && version->major < 1000 && version->minor < 100 ? 1000 * version->major + 10 * version->minor : 0;
}

std::vector<int> capabilities_in(const std::string& gpu_codes) {
  std::vector<int> capabilities;
  for (const std::string& word : split(gpu_codes, " \r\n")) {
    const auto capability = word.starts_with("sm_") ? parse_count(word.substr(3)) : std::nullopt;
    if (capability) capabilities.push_back(*capability);
  }
  std::sort(capabilities.begin(), capabilities.end());
  return capabilities;
}

// Even a dry run writes a file, and hands its path to a shell. Null if there is no place for it.
std::unique_ptr<ScratchFolder> scratch_for_nvcc() {
  for (const fs::path& parent : temporary_folders()) {
    if (to_utf8(parent).find_first_of("$`\"\\\n") != std::string::npos) continue;
    try {
      return std::make_unique<ScratchFolder>(parent);
    } catch (const Error&) {
      continue;
    }
  }
  return nullptr;
}

enum NvccQuestion : size_t { kNvccVersion, kGpuCodes, kDryRun, kNvccQuestions };

void read_answers(Toolkit& toolkit, std::span<const Answer> answers, const Platform& platform) {
  toolkit.version = version_in(answers[kNvccVersion].output);
  if (!answers[kNvccVersion].failure.empty()) {
    toolkit.problem = "nvcc " + answers[kNvccVersion].failure;
  } else if (toolkit.version == 0) {
    toolkit.problem = "nvcc --version names no release";
  } else if (!answers[kGpuCodes].failure.empty() && toolkit.version >= kFirstToListGpuCode) {
    toolkit.problem = "nvcc --list-gpu-code " + answers[kGpuCodes].failure;
  } else {
    toolkit.capabilities = capabilities_in(answers[kGpuCodes].output);
    read_toolkit_files(toolkit, answers.size() > kDryRun ? answers[kDryRun].output : "", platform);
  }
}

// A dry run needs a host compiler, and nvcc itself tries only the name gcc.
Command dry_run_of(const std::string& nvcc) {
  Command command = {nvcc, "--dryrun", "-E", "-x", "cu", "empty.cu"};
  if (!find_program("gcc") && find_program("clang++")) command.insert(command.end(), {"-ccbin", "clang++"});
  return command;
}

void ask(std::vector<FoundToolkit>& found, std::chrono::milliseconds patience, const Platform& platform) {
  // On Windows a dry run would wait for vcvars, to tell of a layout that does not vary.
  const bool runs_dry = platform.system != "windows";
  const size_t each = runs_dry ? kNvccQuestions : kDryRun;
  std::vector<Command> questions;
  for (const auto& [place, toolkit] : found) {
    if (!toolkit.problem.empty()) continue;
    const std::string nvcc = to_utf8(toolkit.nvcc);
    questions.insert(questions.end(), {{nvcc, "--version"}, {nvcc, "--list-gpu-code"}});
    if (runs_dry) questions.push_back(dry_run_of(nvcc));
  }
  if (questions.empty()) return;
  const std::unique_ptr<ScratchFolder> scratch = runs_dry ? scratch_for_nvcc() : nullptr;
  const fs::path temporary = scratch ? scratch->path() : fs::path(runs_dry ? "/tmp" : "");
  const std::vector<Answer> answers = ask_all(questions, patience, temporary);
  std::span<const Answer> left = answers;
  for (auto& [place, toolkit] : found) {
    if (!toolkit.problem.empty()) continue;
    read_answers(toolkit, left.first(each), platform);
    left = left.subspan(each);
  }
}

// The user's own order holds for variables and PATH.
bool toolkit_comes_before(const FoundToolkit& one, const FoundToolkit& other) {
  if (one.place != other.place) return one.place < other.place;
  return one.place > Place::kPath && one.toolkit.version > other.toolkit.version;
}

}  // namespace

std::vector<Toolkit> probe_toolkits(const std::vector<fs::path>& site_folders, std::chrono::milliseconds patience,
                                    const std::vector<std::string>& more_variables, const Platform& platform) {
  std::vector<FoundToolkit> found = find_toolkits(site_folders, more_variables, platform);
  ask(found, patience, platform);
  sort_stably(found.begin(), found.end(), toolkit_comes_before);
  std::vector<Toolkit> toolkits;
  for (const FoundToolkit& next : found) {
    const auto is_it = [&](const Toolkit& known) { return known.nvcc == next.toolkit.nvcc; };
    if (next.toolkit.nvcc.empty() || std::none_of(toolkits.begin(), toolkits.end(), is_it)) {
      toolkits.push_back(next.toolkit);
    }
  }
  return toolkits;
}

}  // namespace opsmith
