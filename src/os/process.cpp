#include "os/process.hpp"

#include "os/error.hpp"
#include "os/text.hpp"

namespace opsmith {

std::string output_of(const Command& command, std::chrono::milliseconds timeout) {
  ProcessGroup group;
  group.start(0, command);
  const std::optional<Finished> finished = group.wait_for_any(timeout);
  if (!finished) throw Error(join(command, " ") + " did not answer in time");
  if (finished->status != 0) {
    const std::string first_line = finished->output.substr(0, finished->output.find('\n'));
    throw Error(join(command, " ") + " failed with status " + std::to_string(finished->status) +
                (first_line.empty() ? "" : ": " + first_line));
  }
  return finished->output;
}

}  // namespace opsmith
