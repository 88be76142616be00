#include "os/process.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/crash.hpp"
#include "os/fields.hpp"

namespace opsmith {
namespace {

std::string failure_of(const Finished& finished) {
  constexpr size_t kLongestQuote = 300;
  if (finished.status == 0) return {};
  if (const std::string crash = crash_code(finished.status); !crash.empty()) return "crashed with " + crash;
  const std::string line = first_line_of(finished.output).substr(0, kLongestQuote);
  return "failed with status " + std::to_string(finished.status) + (line.empty() ? "" : ": " + line);
}

}  // namespace

std::vector<Answer> ask_all(const std::vector<Command>& commands, std::chrono::milliseconds timeout,
                            const std::filesystem::path& temporary,
                            const std::map<std::string, std::string>& variables) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + timeout;
  if (commands.empty()) return {};
  std::vector<Answer> answers(commands.size(), {.failure = "did not answer in time"});
  try {
    ProcessGroup group(temporary, variables);
    for (size_t id = 0; id < commands.size(); ++id) {
      try {
        group.start(id, commands[id]);
      } catch (const Error& error) {
        answers[id].failure = std::string("did not start: ") + error.what();
      }
    }
    while (group.running() > 0) {
      auto finished = group.wait_for_any(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()));
      if (!finished) break;
      answers[finished->id] = {failure_of(*finished), std::move(finished->output)};
    }
  } catch (const Error& error) {
    answers.assign(commands.size(), {.failure = std::string("could not be asked: ") + error.what()});
  }
  return answers;
}

}  // namespace opsmith
