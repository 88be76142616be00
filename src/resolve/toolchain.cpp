#include "resolve/toolchain.hpp"

#include <algorithm>
#include <tuple>

#include "base/text.hpp"
#include "resolve/remedy.hpp"
#include "resolve/toolkit_code.hpp"

namespace opsmith {
namespace {

using Strings = std::vector<std::string>;

class TurnedDown {
 public:
  // True if there is a reason. A compiler comes up once for each toolkit, but is recorded once.
  bool add(const std::string& candidate, const std::string& reason) {
    if (reason.empty()) return false;
    const std::string line = candidate + "  " + reason;
    if (std::find(lines_.begin(), lines_.end(), line) == lines_.end()) lines_.push_back(line);
    return true;
  }

  Strings notes() const {
    Strings notes;
    for (const std::string& line : lines_) notes.push_back("not using " + line);
    return notes;
  }

  [[noreturn]] void give_up(std::string message, const std::string& fix) const {
    for (const std::string& line : lines_) message += "\n  " + line;
    throw NoToolchain(message + "\n  fix: " + fix);
  }

 private:
  Strings lines_;
};

// CUDAHOSTCXX speaks of nvcc alone, so a CPU build takes that compiler only when nothing else works.
std::vector<Compiler> compilers_in_order(const Tools& tools, const Needs& needs) {
  std::vector<Compiler> compilers = tools.compilers;
  const auto rank = [&](const Compiler& compiler) { return (compiler.variable == "CUDAHOSTCXX") != needs.cuda; };
  std::stable_sort(compilers.begin(), compilers.end(),
                   [&](const Compiler& one, const Compiler& other) { return rank(one) < rank(other); });
  return compilers;
}

// First those that drop the least of the target; then the user's own choice; then those that make machine code.
std::vector<Toolkit> toolkits_in_order(const Tools& tools, const Needs& needs) {
  const auto rank = [&](const Toolkit& toolkit) {
    const ToolkitCode code = code_for(needs.target, toolkit);
    return std::tuple(code.dropped.size(), toolkit.variable.empty(), toolkit.variable.empty() && code.leans_on_ptx);
  };
  std::vector<Toolkit> toolkits = tools.toolkits;
  std::stable_sort(toolkits.begin(), toolkits.end(),
                   [&](const Toolkit& one, const Toolkit& other) { return rank(one) < rank(other); });
  return toolkits;
}

Toolchain pair_up(const Toolkit& toolkit, const Compiler& host, const Needs& needs, const TurnedDown& turned_down) {
  const ToolkitCode code = code_for(needs.target, toolkit);
  Toolchain toolchain{host, toolkit, code.code, turned_down.notes()};
  if (!code.dropped.empty()) {
    toolchain.notes.push_back("dropped " + join(names_of(code.dropped), ", ") + ", which " + short_name(toolkit) +
                              " does not have");
  }
  return toolchain;
}

// The user should learn why the toolkit that they named was not even tried.
void note_outranked(const Tools& tools, const Needs& needs, Toolchain& chosen) {
  const size_t lost = code_for(needs.target, chosen.toolkit).dropped.size();
  for (const Toolkit& toolkit : tools.toolkits) {
    const std::vector<Architecture> dropped = code_for(needs.target, toolkit).dropped;
    if (toolkit.variable.empty() || dropped.size() <= lost) continue;
    chosen.notes.push_back("not using " + toolkit.origin + "  " + short_name(toolkit) + " has no " +
                           join(names_of(dropped), ", "));
  }
}

Toolchain resolve_cpu(const Tools& tools, const Needs& needs, const Trial& trial) {
  TurnedDown turned_down;
  for (const Compiler& compiler : compilers_in_order(tools, needs)) {
    if (turned_down.add(compiler.origin, objection_to(compiler, needs))) continue;
    Toolchain toolchain{.compiler = compiler, .notes = turned_down.notes()};
    if (!turned_down.add(compiler.origin, trial(toolchain))) return toolchain;
  }
  turned_down.give_up("no usable C++ compiler", remedy_for(tools, needs));
}

Toolchain resolve_cuda(const Tools& tools, const Needs& needs, const Trial& trial) {
  const std::vector<Compiler> compilers = compilers_in_order(tools, needs);
  TurnedDown turned_down;
  bool has_toolkit = false;
  for (const Toolkit& toolkit : toolkits_in_order(tools, needs)) {
    if (turned_down.add(toolkit.origin, objection_to(toolkit, needs))) continue;
    has_toolkit = true;
    for (const Compiler& host : compilers) {
      const std::string pair = toolkit.origin + " with " + host.origin;
      if (turned_down.add(host.origin, objection_to(host, needs))) continue;
      if (turned_down.add(pair, objection_to(toolkit, host, needs))) continue;
      Toolchain toolchain = pair_up(toolkit, host, needs, turned_down);
      note_outranked(tools, needs, toolchain);
      if (!turned_down.add(pair, trial(toolchain))) return toolchain;
    }
  }
  turned_down.give_up(has_toolkit ? "no C++ compiler works with a CUDA toolkit for " + describe(needs.target)
                                  : "no usable CUDA toolkit for " + describe(needs.target),
                      remedy_for(tools, needs));
}

}  // namespace

std::string describe(const Toolchain& toolchain) {
  if (toolchain.architectures.empty()) return short_name(toolchain.compiler);
  return short_name(toolchain.toolkit) + ", " + short_name(toolchain.compiler) + ", " +
         join(names_of(toolchain.architectures), " ");
}

GpuTarget settled(GpuTarget target, const Toolchain& toolchain) {
  target.architectures = toolchain.architectures;
  target.all_from.reset();
  std::erase_if(target.gpus, [&](const Gpu& gpu) {
    return std::none_of(toolchain.architectures.begin(), toolchain.architectures.end(),
                        [&](const Architecture& code) { return runs_on(code, gpu.capability); });
  });
  return target;
}

Toolchain resolve(const Tools& tools, const Needs& needs, const Trial& trial) {
  return needs.cuda ? resolve_cuda(tools, needs, trial) : resolve_cpu(tools, needs, trial);
}

std::string verdict_on(const Toolkit& toolkit, const Compiler& host, const Needs& needs, const Trial& trial) {
  for (const std::string& objection :
       {objection_to(toolkit, needs), objection_to(host, needs), objection_to(toolkit, host, needs)}) {
    if (!objection.empty()) return objection;
  }
  return trial(pair_up(toolkit, host, needs, {}));
}

}  // namespace opsmith
