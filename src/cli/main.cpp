#include <algorithm>
#include <exception>
#include <string>

#include "cli/check.hpp"
#include "cli/commands.hpp"
#include "cli/exec.hpp"
#include "cli/explain.hpp"
#include "cli/new.hpp"
#include "cli/output.hpp"
#include "os/console.hpp"
#include "probe/machine.hpp"

namespace opsmith::cli {
namespace {

using Words = std::vector<std::string>;

std::string usage_of(const Subcommand& command) {
  return "usage: opsmith " + std::string(command.name) + " " + std::string(command.synopsis);
}

void print_overview(const std::vector<Subcommand>& commands) {
  print_result("usage: opsmith COMMAND [ARGUMENT ...]\n");
  std::vector<Words> rows;
  rows.reserve(commands.size() + 2);
  for (const Subcommand& command : commands)
    rows.push_back({"", std::string(command.name), std::string(command.summary)});
  rows.push_back({"", "--version", "print the version"});
  rows.push_back({"", "--help", "print this, or a command's own help if it follows one"});
  print_table(rows);
}

bool is_help(const std::string& word) { return word == "--help" || word == "-h"; }

ExitStatus run(const Subcommand& command, const Words& words) {
  if (std::any_of(words.begin(), std::find(words.begin(), words.end(), "--"), is_help)) {
    print_result(usage_of(command) + "\n\n" + std::string(command.details));
    return ExitStatus::kDone;
  }
  try {
    return command.run(Arguments(words, command.options));
  } catch (const UsageError& error) {
    print_error(error.what() + ("\n" + usage_of(command)));
    return ExitStatus::kWrongUsage;
  }
}

ExitStatus dispatch(const Words& words) {
  const std::vector<Subcommand> commands = {generate_command(), quantize_command(), report_command(),  build_command(),
                                            new_command(),      cache_command(),    explain_command(), exec_command(),
                                            wheel_command(),    enable_command(),   disable_command()};
  const std::string first = words.empty() ? "" : words[0];
  if (is_help(first)) {
    print_overview(commands);
    return ExitStatus::kDone;
  }
  if (first == "--version") {
    print_result("opsmith " OPSMITH_VERSION);
    return ExitStatus::kDone;
  }
  // The program starts itself for what may crash or hang.
  if (first == kDriverCommand && words.size() == 2) {
    print_result(answer_driver_question(words[1]));
    return ExitStatus::kDone;
  }
  if (first == kCheckCommand) {
    run_check_command(Words(words.begin() + 1, words.end()));
    return ExitStatus::kDone;
  }
  std::string names;
  for (const Subcommand& command : commands) {
    if (command.name == first) return run(command, Words(words.begin() + 1, words.end()));
    names.append(command.name).append(", ");
  }
  print_error((words.empty() ? "a command is needed" : "there is no command \"" + first + "\"") +
              "\n  the choices are: " + names + "--version, --help");
  return ExitStatus::kWrongUsage;
}

}  // namespace
}  // namespace opsmith::cli

#ifdef _WIN32
int wmain(int count, wchar_t** words) {
#else
int main(int count, char** words) {
#endif
  try {
    return static_cast<int>(opsmith::cli::dispatch(opsmith::start_program(count, words)));
  } catch (const std::exception& error) {
    opsmith::cli::print_error(error.what());
    return static_cast<int>(opsmith::cli::ExitStatus::kFailed);
  }
}
