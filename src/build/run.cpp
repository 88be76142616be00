#include "build/run.hpp"

#include "os/environment.hpp"
#include "os/error.hpp"
#include "os/files.hpp"
#include "os/text.hpp"

namespace opsmith {
namespace {

constexpr int kKilledStatus = 128 + 9;

std::string trimmed(const std::string& output) { return output.substr(0, output.find_last_not_of("\r\n") + 1); }

[[noreturn]] void report_failure(const std::string& title, const Step& step, const Finished& finished) {
  std::string message = "cannot build " + title + ": " + step.label + " failed with status " +
                        std::to_string(finished.status) + "\n" + trimmed(finished.output) +
                        "\n  command: " + join(step.command, " ");
  if (finished.status == kKilledStatus) message += "\n  fix: if memory ran out, set MAX_JOBS=1";
  throw Error(message);
}

}  // namespace

int job_limit() {
  const std::string setting = environment_variable("MAX_JOBS");
  if (setting.empty()) return usable_cores();
  const int jobs = parse_count(setting).value_or(0);
  if (jobs == 0) throw Error("MAX_JOBS is \"" + setting + "\", but must be a whole number from 1 up");
  return jobs;
}

void run_plan(const Plan& plan, const std::string& title, int jobs, const Observer& observer) {
  for (const GeneratedFile& file : plan.files) write_file(file.path, file.content);
  std::vector<Step> steps = plan.compiles;
  steps.push_back(plan.link);

  ProcessGroup group(plan.scratch);
  size_t started = 0;
  while (started < steps.size() || group.running() > 0) {
    observer.stop_if_cancelled();
    const bool is_link = started == plan.compiles.size();
    if (started < steps.size() && group.running() < static_cast<size_t>(is_link ? 1 : jobs)) {
      const Step& step = steps[started];
      group.start(started++, step.command);
      observer.tell("[" + std::to_string(started) + "/" + std::to_string(steps.size()) + "] " + title + ": " +
                    step.label);
    } else if (const auto finished = group.wait_for_any(Observer::kInterval)) {
      if (finished->status != 0) report_failure(title, steps[finished->id], *finished);
      if (!finished->output.empty()) observer.tell(trimmed(finished->output));
    }
  }
}

}  // namespace opsmith
