#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "build/provide.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "explain/explain.hpp"
#include "os/console.hpp"
#include "os/environment.hpp"
#include "probe/driver.hpp"
#include "probe/python.hpp"
#include "resolve/deepspeed_names.hpp"
#include "resolve/target.hpp"

namespace opsmith::cli {
namespace {

constexpr int kBuildJsonFormat = 1;

constexpr std::string_view kBuildDetails =
    R"(Builds ops ahead of their first use: those named, those in the folders given, or else all the bundled ones.
With none named, DS_BUILD_OPS and DS_BUILD_<OP> (0 or 1) choose among them.

  --backend cpu|cuda  only this back end. Without it: the CPU one, and the CUDA one if there is a GPU, --arch or
                      TORCH_CUDA_ARCH_LIST
  --arch LIST         GPU architectures, in place of this machine's: "7.5;9.0", 9.0a, 7.5+PTX, compute_75 (PTX only),
                      Ampere, native, all
  --target T          for another kind of machine: linux-x86_64, linux-aarch64 or windows-x86_64, or a triple. It
                      takes the compiler in CXX, or one on PATH such as aarch64-linux-gnu-g++. CPU back ends only
  --json              print the results as JSON)";

struct Choices {
  std::optional<Backend> backend;
  ArchitectureList architectures;
  Platform platform = host_platform();
};

struct Outcome {
  std::string op;
  Backend backend = Backend::kCpu;
  std::string status{};  // built, cached, skipped or failed
  std::string reason{};  // for the last two
  Provided provided{};
};

Choices read_choices(const Arguments& arguments) {
  Choices choices;
  if (const auto name = arguments.value("--backend")) {
    choices.backend = parse_backend(*name);
    if (!choices.backend) throw UsageError("--backend is \"" + *name + "\", but must be cpu or cuda");
  }
  if (arguments.has("--arch") && choices.backend == Backend::kCpu) {
    throw UsageError("--arch names GPUs, so it does not go with --backend cpu");
  }
  choices.architectures = read_architectures(arguments);
  choices.platform = read_target(arguments);
  return choices;
}

std::vector<Backend> backends_to_build(const Manifest& op, const Choices& choices, bool named) {
  std::vector<Backend> backends;
  for (const auto& [backend, recipe] : op.backends) {
    if (choices.backend.value_or(backend) == backend) backends.push_back(backend);
  }
  // Asking for what a named op lacks is an error, which provide() words.
  if (backends.empty() && named && choices.backend) backends.push_back(*choices.backend);
  return backends;
}

// Empty unless it is a CUDA back end that nobody asked for, with no GPU to build it for or for another target.
std::string reason_to_skip(Backend backend, const Choices& choices) {
  if (backend == Backend::kCpu || choices.backend || !choices.architectures.empty()) return {};
  if (is_foreign(choices.platform)) return "a CUDA back end is built on " + name_of(choices.platform) + " itself";
  if (!environment_variable("TORCH_CUDA_ARCH_LIST").empty() || !probe_driver().gpus.empty()) return {};
  return "no GPU here; --arch builds for one elsewhere";
}

Outcome build_one(Folders folders, const Manifest& op, Backend backend, const Choices& choices) {
  const DeferredInterrupt interrupt;
  if (const std::string reason = reason_to_skip(backend, choices); !reason.empty()) {
    return {op.name, backend, "skipped", reason};
  }
  if (backend == Backend::kCuda) folders.site_folders = probe_python("", kProbePatience).site_folders;
  const Observer observer{print_progress, [&] { return interrupt.requested(); }};
  try {
    const Provided provided =
        provide(folders, op, {.backend = backend, .architectures = choices.architectures, .platform = choices.platform},
                observer);
    return {op.name, backend, provided.built ? "built" : "cached", "", provided};
  } catch (const Error& error) {
    const std::string reason = explain::with_explanation(error.what());
    print_error(reason);
    return {op.name, backend, "failed", reason};
  }
}

void print_as_json(const std::vector<Outcome>& outcomes) {
  using Json = nlohmann::json;
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json ops = Json::array();
  for (const Outcome& outcome : outcomes) {
    ops.push_back({{"name", outcome.op},
                   {"backend", name_of(outcome.backend)},
                   {"status", outcome.status},
                   {"reason", or_null(outcome.reason)},
                   {"library", or_null(to_utf8(outcome.provided.library))},
                   {"architectures", names_of(outcome.provided.architectures)}});
  }
  print_result(Json{{"format", kBuildJsonFormat}, {"ops", ops}}.dump(2, ' ', true, Json::error_handler_t::replace));
}

void print_as_table(const std::vector<Outcome>& outcomes) {
  Rows rows;
  for (const Outcome& outcome : outcomes) {
    auto& row = rows.emplace_back(std::vector<std::string>{outcome.op, name_of(outcome.backend), outcome.status});
    if (outcome.status == "failed") continue;
    row.push_back(outcome.status == "skipped" ? outcome.reason : to_utf8(outcome.provided.library));
  }
  print_table(rows);
}

std::vector<std::string> switched_on_ops(const Folders& folders) {
  const OpSelection selection = select_ops(bundled_ops(folders), variables_starting_with(kSwitchPrefix));
  for (const std::string& note : selection.notes) print_progress("note: " + note);
  return selection.ops;
}

ExitStatus run_build_command(const Arguments& arguments) {
  const Choices choices = read_choices(arguments);
  const Folders folders = find_folders();
  const bool named = !arguments.operands().empty();
  const std::vector<Manifest> ops = find_ops(folders, named ? arguments.operands() : switched_on_ops(folders));

  std::vector<Outcome> outcomes;
  for (const Manifest& op : ops) {
    for (const Backend backend : backends_to_build(op, choices, named)) {
      outcomes.push_back(build_one(folders, op, backend, choices));
    }
  }
  (arguments.has("--json") ? print_as_json : print_as_table)(outcomes);
  const auto failed = [](const Outcome& outcome) { return outcome.status == "failed"; };
  return std::any_of(outcomes.begin(), outcomes.end(), failed) ? ExitStatus::kFailed : ExitStatus::kDone;
}

}  // namespace

Subcommand build_command() {
  return {.name = "build",
          .synopsis = "[OP or DIR ...] [--backend cpu|cuda] [--arch LIST] [--target T] [--json]",
          .summary = "build ops ahead of their first use",
          .details = kBuildDetails,
          .options = {{"--backend", true}, {"--arch", true}, {"--target", true}, {"--json"}},
          .run = run_build_command};
}

}  // namespace opsmith::cli
