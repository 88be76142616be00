// Running other programs: from argument lists, never through a shell.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace opsmith {

// The program's path, then its arguments.
using Command = std::vector<std::string>;

// What a program prints beyond this is dropped.
inline constexpr size_t kMostOutput = size_t{4} << 20;

struct Finished {
  size_t id = 0;
  int status = 0;      // 128 + N if signal N ended it
  std::string output;  // standard output and error together
};

// Programs that cannot outlive their owner. They and their children are killed when the group is destroyed, and when
// this process dies by any means.
class ProcessGroup {
 public:
  // The programs keep their temporary files in `temporary`, if it is given, and get `variables` over ours. They start
  // in `folder`, or else where this process is.
  explicit ProcessGroup(const std::filesystem::path& temporary = {},
                        const std::map<std::string, std::string>& variables = {},
                        const std::filesystem::path& folder = {});
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();

  // Throws Error if the program cannot be started.
  void start(size_t id, const Command& command);
  size_t running() const;
  // A program that has ended, or nothing if none did in time.
  std::optional<Finished> wait_for_any(std::chrono::milliseconds timeout);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct Answer {
  std::string failure{};  // empty if the program ended with status 0, else as in "crashed with signal 11"
  std::string output{};
};

// Runs the programs side by side, for `timeout` in all. Never throws for their faults.
std::vector<Answer> ask_all(const std::vector<Command>& commands, std::chrono::milliseconds timeout,
                            const std::filesystem::path& temporary = {},
                            const std::map<std::string, std::string>& variables = {});

}  // namespace opsmith
