#include "probe/machine.hpp"

#include <algorithm>
#include <future>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/fields.hpp"
#include "probe/compilers.hpp"
#include "probe/driver_library.hpp"
#include "probe/machine_json.hpp"
#include "probe/nvml.hpp"
#include "probe/python.hpp"
#include "probe/system.hpp"
#include "probe/toolkits.hpp"

namespace opsmith {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

// Each question is also the key of its answer among a machine's facts.
constexpr const char* kCudaQuestion = "driver";
constexpr const char* kNvmlQuestion = "nvml";
// Stub libraries print on the same stream.
constexpr const char* kAnswerMark = "opsmith-answer";

// A fixed list, so that no secret can reach a bug report.
constexpr const char* kVariables[] = {"CC",
                                      "CONDA_PREFIX",
                                      "CUDAHOSTCXX",
                                      "CUDA_DEVICE_ORDER",
                                      "CUDA_HOME",
                                      "CUDA_PATH",
                                      "CUDA_VISIBLE_DEVICES",
                                      "CXX",
                                      "MAX_JOBS",
                                      "NVCC_APPEND_FLAGS",
                                      "NVCC_CCBIN",
                                      "NVCC_PREPEND_FLAGS",
                                      "OPSMITH_CACHE",
                                      "OPSMITH_CPU",
                                      "OPSMITH_CUDA",
                                      "TORCH_CUDA_ARCH_LIST",
                                      "VIRTUAL_ENV"};

// An answer counts even if the driver crashed afterwards, as the process ended.
Machine read_answer(const Answer& answer) {
  std::string failure = answer.failure.empty() ? "gave no answer" : answer.failure;
  const Json facts = Json::parse(field_of(answer.output, kAnswerMark).value_or(""), nullptr, false);
  try {
    if (!facts.is_discarded()) return machine_from_json(facts);
  } catch (const Error& error) {
    failure = std::string("gave a senseless answer: ") + error.what();
  }
  const std::string problem = "the query to the NVIDIA driver " + failure;
  return {.driver = {.cuda_version = 0, .gpus = {}, .problem = problem}, .nvml = {.problem = problem}};
}

}  // namespace

Machine probe_machine(const std::filesystem::path& program, const std::string& python,
                      std::chrono::milliseconds patience) {
  const Clock::time_point deadline = Clock::now() + patience;
  auto compilers = std::async(probe_compilers, Search::kCompilers, patience, host_platform());
  auto driver = std::async([&] {
    const std::string self = to_utf8(program);
    return ask_all({{self, kDriverCommand, kCudaQuestion}, {self, kDriverCommand, kNvmlQuestion}}, patience);
  });

  // The toolkits wait for Python's folders, so Python must leave them some of the time.
  Machine machine{.system = probe_system(), .python = probe_python(python, patience * 2 / 3)};
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  machine.tools.toolkits = probe_toolkits(machine.python.site_folders, std::max(left, patience / 3));
  machine.tools.compilers = compilers.get();

  const std::vector<Answer> answers = driver.get();
  machine.driver = read_answer(answers[0]).driver;
  machine.nvml = read_answer(answers[1]).nvml;
  if (machine.nvml.driver_version.empty()) machine.nvml.driver_version = kernel_module_version();
  for (const char* name : kVariables) {
    if (has_variable(name)) machine.variables[name] = environment_variable(name);
  }
  return machine;
}

std::string answer_driver_question(const std::string& question) {
  Machine machine;
  if (question == kCudaQuestion) {
    machine.driver = probe_driver();
  } else if (question == kNvmlQuestion) {
    machine.nvml = probe_nvml();
  } else {
    throw Error("the question is \"" + question + "\", but must be " + kCudaQuestion + " or " + kNvmlQuestion);
  }
  const Json facts = {{question, machine_to_json(machine)[question]}};
  return "\n" + std::string(kAnswerMark) + " " + facts.dump(-1, ' ', /*ensure_ascii=*/true) + "\n";
}

}  // namespace opsmith
