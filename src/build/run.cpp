#include "build/run.hpp"

#include <algorithm>
#include <string_view>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/files_read.hpp"
#include "build/search_variables.hpp"
#include "os/crash.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"

namespace opsmith {
namespace {

// Windows' tools end their lines with a carriage return too.
std::string trimmed(std::string output) {
  std::erase(output, '\r');
  return output.substr(0, output.find_last_not_of('\n') + 1);
}

// A diagnostic, in any language, has a colon and a space after its place.
std::string remarks(const Plan& plan, const std::string& output) {
  return plan.tools_chatter && output.find(": ") == std::string::npos ? "" : trimmed(output);
}

std::map<std::string, std::string> variables_of(const Plan& plan) {
  std::map<std::string, std::string> variables = plan.variables;
  // They must name the folders that inputs.hpp takes them for, wherever the tools run.
  const auto make_absolute = [&](const char* variable) {
    std::vector<std::string> folders;
    for (const std::filesystem::path& folder : folders_in_variable(variable)) folders.push_back(to_utf8(folder));
    if (has_variable(variable))
      variables.try_emplace(variable, join(folders, std::string(1, list_separator(host_platform()))));
  };
  std::for_each(std::begin(kHeaderVariables), std::end(kHeaderVariables), make_absolute);
  std::for_each(std::begin(kLibraryVariables), std::end(kLibraryVariables), make_absolute);
  if (plan.include_first.empty()) return variables;
  std::string folders;
  for (const std::filesystem::path& folder : plan.include_first) folders += to_utf8(folder) + ";";
  variables["INCLUDE"].insert(0, folders);
  return variables;
}

bool says_any(const std::string& output, std::initializer_list<std::string_view> phrases) {
  return std::any_of(phrases.begin(), phrases.end(),
                     [&](std::string_view phrase) { return output.find(phrase) != std::string::npos; });
}

// Not every tool says so, or says it in English.
bool is_nearly_full(const std::filesystem::path& folder) {
  constexpr uintmax_t kLittleRoom = uintmax_t{1} << 20;
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(folder, error);
  return !error && space.capacity > 0 && space.available < kLittleRoom;
}

// What to do if the machine, not the code, made the step fail; otherwise empty. A compiler's driver outlives the stage
// that was killed, so its words count as well as its status.
std::string machine_fault(const Plan& plan, const Finished& finished) {
  const std::string& output = finished.output;
  if (says_any(output, {"No space left on device", "Disk quota exceeded", "File too large", "File size limit",
                        "not enough space on the disk"}) ||
      is_nearly_full(plan.scratch)) {
    return "make room on the disk that holds " + to_utf8(plan.scratch.parent_path()) + ", or set OPSMITH_CACHE and " +
           (host_platform().system == "windows" ? "TMP" : "TMPDIR") + " to folders on another";
  }
  if (!crash_code(finished.status).empty() ||
      says_any(output,
               {"signal terminated program", "terminated with signal", "failed due to signal", "died due to signal",
                "out of memory", "memory exhausted", "Cannot allocate memory", "out of heap space"})) {
    return "build it again; if memory ran out, set MAX_JOBS=1";
  }
  return {};
}

[[noreturn]] void report_failure(const Plan& plan, const std::string& title, const Step& step,
                                 const Finished& finished) {
  const std::string message = "cannot build " + title + ": " + step.label + " failed with status " +
                              std::to_string(finished.status) + "\n" + trimmed(finished.output) +
                              "\n  command: " + join(step.command, " ");
  if (const std::string fix = machine_fault(plan, finished); !fix.empty()) throw Error(message + "\n  fix: " + fix);
  throw CompileError(message, finished.output);
}

}  // namespace

int jobs_that_fit(int cores, std::optional<uint64_t> free_bytes) {
  constexpr uint64_t kBytesPerJob = uint64_t{1} << 30;
  if (!free_bytes) return cores;
  return static_cast<int>(std::clamp<uint64_t>(*free_bytes / kBytesPerJob, 1, static_cast<uint64_t>(cores)));
}

int job_limit() {
  const std::string setting = environment_variable("MAX_JOBS");
  if (setting.empty()) return jobs_that_fit(usable_cores(), free_memory());
  const int jobs = parse_count(setting).value_or(0);
  if (jobs == 0) throw Error("MAX_JOBS is \"" + setting + "\", but must be a whole number from 1 up");
  return jobs;
}

FilesRead run_plan(const Plan& plan, const std::string& title, int jobs, const Observer& observer) {
  for (const GeneratedFile& file : plan.files) write_file(file.path, file.content);
  std::vector<Step> steps = plan.compiles;
  steps.push_back(plan.link);

  ProcessGroup group(plan.scratch, variables_of(plan), plan.folder);
  FilesRead read;
  size_t started = 0;
  while (started < steps.size() || group.running() > 0) {
    observer.stop_if_cancelled();
    const bool is_link = started == plan.compiles.size();
    if (started < steps.size() && group.running() < static_cast<size_t>(is_link ? 1 : jobs)) {
      const Step& step = steps[started];
      group.start(started++, step.command);
      observer.tell("[" + std::to_string(started) + "/" + std::to_string(steps.size()) + "] " + title + ": " +
                    step.label);
    } else if (auto finished = group.wait_for_any(Observer::kInterval)) {
      if (finished->id == plan.compiles.size() && plan.link_is_traced) {
        read.libraries = take_files_linked(finished->output, plan.folder);
      }
      if (finished->status != 0) report_failure(plan, title, steps[finished->id], *finished);
      if (const std::string said = remarks(plan, finished->output); !said.empty()) observer.tell(said);
    }
  }
  read.headers = files_compiled(plan.scratch);
  const auto is_scratch = [&](const std::string& file) {
    return file.find(to_utf8(plan.scratch.filename())) != file.npos;
  };
  std::erase_if(read.headers, is_scratch);
  std::erase_if(read.libraries, is_scratch);
  return read;
}

}  // namespace opsmith
