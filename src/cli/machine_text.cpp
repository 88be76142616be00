#include "cli/machine_text.hpp"

#include "base/text.hpp"
#include "resolve/architecture.hpp"
#include "resolve/objections.hpp"

namespace opsmith::cli {
namespace {

using Strings = std::vector<std::string>;

constexpr const char* kUnavailable = "unavailable";

std::string listing(Strings parts) {
  std::erase(parts, "");
  return join(parts, ", ");
}

template <class Number>
std::string figure(const std::optional<Number>& value, const char* unit, Number divisor = 1) {
  return value ? std::to_string((*value + divisor / 2) / divisor) + unit : kUnavailable;
}

std::string mebibytes(const std::optional<uint64_t>& bytes) { return figure(bytes, " MiB", uint64_t{1} << 20); }

void add(Rows& rows, const std::string& label, const Strings& lines) {
  for (const std::string& line : lines) rows.push_back({&line == lines.data() ? label : "", line});
}

void add_system(Rows& rows, const System& system) {
  add(rows, "system",
      {listing({system.distribution, name_of(system.platform), system.kernel, system.wsl ? "WSL" : "",
                system.glibc_minor == 0 ? "" : "glibc 2." + std::to_string(system.glibc_minor)})});
  add(rows, "CPU",
      {listing({system.cpu, std::to_string(system.cores) + (system.cores == 1 ? " core" : " cores"),
                join(system.instruction_sets, " ")})});
  const std::string shm = "; /dev/shm free " + mebibytes(system.shm_free) + " of " + mebibytes(system.shm_total);
  add(rows, "memory",
      {"free " + mebibytes(system.memory_free) + " of " + mebibytes(system.memory_total) +
       (system.platform.system == "windows" ? "" : shm)});
}

std::string driver_line(const Machine& machine) {
  const Driver& driver = machine.driver;
  const bool nvml_adds =
      !machine.nvml.problem.empty() &&
      (!driver.gpus.empty() || !machine.nvml.driver_version.empty() || machine.nvml.problem != driver.problem);
  return listing({machine.nvml.driver_version,
                  driver.cuda_version == 0 ? "" : "runs CUDA up to " + cuda_version_name(driver.cuda_version),
                  driver.problem, nvml_adds ? "NVML: " + machine.nvml.problem : ""});
}

Strings card_lines(const Card& card) {
  constexpr int kMilli = 1000;
  return {
      listing({card.name.value_or(std::string("name ") + kUnavailable),
               card.capability ? name_of(Architecture{*card.capability}) : std::string("capability ") + kUnavailable,
               "VBIOS " + card.vbios.value_or(kUnavailable), "InfoROM " + card.inforom.value_or(kUnavailable),
               card.problem}),
      "memory used " + mebibytes(card.memory_used) + ", free " + mebibytes(card.memory_free) + ", total " +
          mebibytes(card.memory_total) + "; utilisation " + figure(card.gpu_percent, "%"),
      "power " + figure(card.power_milliwatts, " W", kMilli) + " of " +
          figure(card.power_limit_milliwatts, " W", kMilli) + "; SM clock " + figure(card.sm_mhz, " MHz") + " of " +
          figure(card.max_sm_mhz, " MHz") + ", memory clock " + figure(card.memory_mhz, " MHz")};
}

// Eight cards must fit the screen too.
std::string card_summary(const Card& card) {
  return card_lines(card).front() + ", free " + mebibytes(card.memory_free) + " of " + mebibytes(card.memory_total);
}

void add_gpus(Rows& rows, const Machine& machine, bool verbose) {
  add(rows, "driver", {driver_line(machine)});
  const std::vector<Card>& cards = machine.nvml.cards;
  for (size_t index = 0; index < cards.size(); ++index)
    add(rows, "GPU " + std::to_string(index),
        verbose || cards.size() <= 2 ? card_lines(cards[index]) : Strings{card_summary(cards[index])});
  if (machine.driver.gpus.size() == cards.size() || machine.driver.gpus.empty()) return;
  Strings seen;
  for (const Gpu& gpu : machine.driver.gpus)
    seen.push_back(gpu.name + " (" + name_of(Architecture{gpu.capability}) + ")");
  add(rows, "CUDA sees", {listing(seen)});
}

std::string torch_line(const Torch& torch) {
  const std::string gpu = !torch.cuda.empty()  ? "CUDA " + torch.cuda
                          : !torch.hip.empty() ? "HIP " + torch.hip
                                               : "no CUDA";
  const char* abi = !torch.cxx11_abi ? "" : *torch.cxx11_abi ? "C++11 ABI" : "pre-C++11 ABI";
  return listing({torch.version, torch.version.empty() ? "" : gpu, abi, join(torch.architectures, " "), torch.problem});
}

std::string dropin_state(const Dropin& dropin) {
  if (dropin.on) return "drop-in on";
  return dropin.problem.empty() ? "drop-in off (opsmith enable)" : "drop-in enabled, but fails: " + dropin.problem;
}

void add_python(Rows& rows, const Python& python) {
  add(rows, "Python", {listing({python.version, to_utf8(python.executable), python.problem})});
  add(rows, "torch",
      {python.torch             ? torch_line(*python.torch)
       : python.problem.empty() ? "not installed"
                                : "not found"});
  if (!python.dropin) return;
  add(rows, "DeepSpeed",
      {listing({python.deepspeed.empty() ? "not installed" : python.deepspeed, dropin_state(*python.dropin)})});
}

std::string facts_of(const Compiler& compiler) {
  return listing({short_name(compiler),
                  compiler.glibc_minor == 0 ? "" : "glibc 2." + std::to_string(compiler.glibc_minor) + " headers"});
}

std::string facts_of(const Toolkit& toolkit) {
  const std::vector<int>& known = toolkit.capabilities;
  const std::string codes =
      known.empty() ? "" : name_of(Architecture{known.front()}) + " to " + name_of(Architecture{known.back()});
  if (toolkit.nvcc.extension() == ".exe") {
    return listing({short_name(toolkit), toolkit.kind, codes,
                    toolkit.max_msvc == 0 ? "" : "up to " + msvc_name(toolkit.max_msvc)});
  }
  return listing({short_name(toolkit), toolkit.kind, codes,
                  toolkit.max_gcc == 0 ? "" : "gcc up to " + std::to_string(toolkit.max_gcc),
                  toolkit.max_clang == 0 ? "" : "clang up to " + std::to_string(toolkit.max_clang)});
}

template <class Tool>
Strings tool_lines(const std::vector<Tool>& tools, bool verbose) {
  Strings lines;
  bool has_sound_one = false;
  for (const Tool& tool : tools) {
    if (!verbose && has_sound_one && tool.variable.empty() && tool.problem.empty()) continue;
    lines.push_back(tool.origin + "  " + (tool.problem.empty() ? facts_of(tool) : "unusable: " + tool.problem));
    has_sound_one = has_sound_one || tool.problem.empty();
  }
  if (const size_t hidden = tools.size() - lines.size(); hidden > 0) {
    lines.push_back("and " + std::to_string(hidden) + " more; --verbose lists them");
  }
  return tools.empty() ? Strings{"none found"} : lines;
}

}  // namespace

Rows machine_as_rows(const Machine& machine, bool verbose) {
  Rows rows;
  add_system(rows, machine.system);
  add_gpus(rows, machine, verbose);
  add_python(rows, machine.python);
  add(rows, "compilers", tool_lines(machine.tools.compilers, verbose));
  add(rows, "toolkits", tool_lines(machine.tools.toolkits, verbose));
  Strings variables;
  for (const auto& [name, value] : machine.variables) variables.emplace_back(name).append("=").append(value);
  add(rows, "variables", variables);
  return rows;
}

}  // namespace opsmith::cli
