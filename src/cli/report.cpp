#include "cli/report.hpp"

#include "base/text.hpp"
#include "build/provide.hpp"
#include "check/script.hpp"
#include "cli/check.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "os/console.hpp"
#include "os/library.hpp"
#include "os/user_path.hpp"

namespace opsmith::cli {
namespace {

constexpr std::string_view kReportDetails =
    R"(Shows this machine, and whether each back end of each op is ready, buildable or unavailable. The ops are the bundled
ones, or those named.

  --check       build each op and run it on a small input; the status is 1 if one fails
  --verbose     list every compiler and toolkit, and try every pair of them
  --markdown    for a bug report, with your name and home folder masked
  --json        for programs
  --python EXE  describe that interpreter's environment
  --facts FILE  judge the machine in a saved --json report, not this one)";

void refuse_together(const Arguments& arguments, const std::string& one, const std::string& other) {
  if (arguments.has(one) && arguments.has(other)) throw UsageError(one + " does not go with " + other);
}

// The user may hide the GPUs on purpose. Otherwise a driver that is installed should offer one.
bool should_have_a_gpu(const Machine& machine) {
  return !machine.driver.gpus.empty() ||
         (!machine.nvml.driver_version.empty() && !machine.variables.contains("CUDA_VISIBLE_DEVICES"));
}

// False if the op was expected to work and does not.
bool check(const Folders& folders, const Manifest& op, const Survey& survey, const Observer& observer, OpState& state) {
  if (state.status == Status::kUnavailable)
    return state.backend == Backend::kCuda && !should_have_a_gpu(survey.machine());
  const bool has_device = state.backend == Backend::kCpu || !survey.machine().driver.gpus.empty();
  Request request{.backend = state.backend};
  if (!has_device) request.architectures.listed = state.architectures;
  try {
    state.library = provide(folders, op, request, observer).library;
    if (!has_device) {
      state.reason = "built, but there is no GPU here to run it";
      return !should_have_a_gpu(survey.machine());
    }
    if (const std::string fault = check_in_child(op.folder, state.backend, state.library); !fault.empty()) {
      throw Error("its check failed: " + fault +
                  "\n  fix: opsmith cache clean; if it still fails, send in opsmith report --markdown");
    }
    state.status = Status::kReady;
    state.reason =
        std::filesystem::exists(op.folder / check::kScriptName) ? "passed its check" : "loads; it has no check";
    return true;
  } catch (const Error& error) {
    state.set_unavailable(error.what());
    return false;
  }
}

Survey survey_of(const Arguments& arguments, const Folders& folders, const Observer& observer) {
  if (const auto file = arguments.value("--facts")) return survey_from_file(path_from_utf8(expand_home(*file)));
  return {probe_machine(own_binary(), arguments.value("--python").value_or("")), folders, observer};
}

void print(const Report& report, const Arguments& arguments) {
  if (arguments.has("--json")) {
    print_result(report_as_json(report).dump(2, ' ', true, nlohmann::ordered_json::error_handler_t::replace));
  } else {
    print_result(arguments.has("--markdown") ? report_as_markdown(report) : report_as_text(report));
  }
}

ExitStatus run_report_command(const Arguments& arguments) {
  refuse_together(arguments, "--json", "--markdown");
  refuse_together(arguments, "--facts", "--check");
  refuse_together(arguments, "--facts", "--python");
  Folders folders = find_folders();
  const std::vector<Manifest> ops =
      find_ops(folders, arguments.operands().empty() ? bundled_ops(folders) : arguments.operands(),
               arguments.value("--python").value_or(""));

  // Made after the probe, so that Ctrl-C does not wait for a hung driver.
  std::optional<DeferredInterrupt> interrupt;
  const Observer observer{print_progress, [&] { return interrupt && interrupt->requested(); }};
  Survey survey = survey_of(arguments, folders, observer);
  interrupt.emplace();
  folders.site_folders = survey.machine().python.site_folders;

  Report report{.machine = survey.machine(), .verbose = arguments.has("--verbose")};
  bool sound = true;
  for (const Manifest& op : ops) {
    for (const auto& [backend, recipe] : op.backends) {
      OpState& state = report.ops.emplace_back(survey.state_of(op, backend));
      if (arguments.has("--check")) sound = check(folders, op, survey, observer, state) && sound;
    }
  }
  if (report.verbose) report.pairs = survey.judge_pairs();
  report.trials = survey.trials();
  interrupt.reset();
  print(report, arguments);
  return sound ? ExitStatus::kDone : ExitStatus::kFailed;
}

}  // namespace

Subcommand report_command() {
  return {.name = "report",
          .synopsis = "[OP or DIR ...] [--check] [--verbose] [--markdown | --json] [--python EXE | --facts FILE]",
          .summary = "show this machine, and what each op can do on it",
          .details = kReportDetails,
          .options = {{"--check"}, {"--verbose"}, {"--markdown"}, {"--json"}, {"--python", true}, {"--facts", true}},
          .run = run_report_command};
}

}  // namespace opsmith::cli
