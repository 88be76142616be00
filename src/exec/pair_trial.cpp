#include "exec/pair_trial.hpp"

#include "base/text.hpp"
#include "build/files_read.hpp"
#include "build/scratch.hpp"
#include "build/trial.hpp"
#include "build/trial_record.hpp"
#include "os/environment.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr std::chrono::seconds kPatience{60};

// Pairs that pass the version checks fail in glibc's maths, which nvcc includes by itself, or in <functional>.
constexpr const char* kSource = "#include <functional>\n__global__ void fill(float* x) { *x = 1; }\n";

}  // namespace

std::string try_pair(const Toolkit& toolkit, const Compiler& host, int standard, const fs::path& cache) {
  if (!survives_nvcc(host.command[0])) return "nvcc would hand the $, ` or quote in its path to a shell";
  Command command = {to_utf8(toolkit.nvcc), "-ccbin", host.command[0], "-c"};
  // Or nvcc would run vcvars again, for the default toolset.
  if (host.family == "msvc") command.emplace_back("--use-local-env");
  if (standard != 0) command.push_back("-std=c++" + std::to_string(standard));
  std::string question = join(command, "\n");
  for (const char* variable : {"NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH", "CPLUS_INCLUDE_PATH"}) {
    question += "\n" + environment_variable(variable);
  }
  const TrialRecord record(cache, question);
  if (record.read()) return {};

  const ScratchFolder scratch(scratch_parent(temporary_folders().front(), Backend::kCuda));
  const auto file = [&](const char* name) { return to_utf8(scratch.path() / name); };
  write_file(scratch.path() / "trial.cu", kSource);
  command.insert(command.end(), {file("trial.cu"), "-o", file("trial.o"), "-MD", "-MF", file("trial.d")});
  const Answer answer = ask_all({command}, kPatience, scratch.path(), host.variables)[0];
  if (!answer.failure.empty()) {
    return answer.output.empty() ? "the trial compile " + answer.failure
                                 : "the trial compile failed: " + first_error(answer.output);
  }
  std::set<std::string> files = parse_dependencies(read_if_there(scratch.path() / "trial.d"));
  files.erase(file("trial.cu"));
  files.insert({to_utf8(toolkit.nvcc), host.command[0]});
  record.write("", files);
  return {};
}

}  // namespace opsmith
