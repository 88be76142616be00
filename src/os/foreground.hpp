// Running the user's own command as a shell would, while keeping a copy of what it prints.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "os/process.hpp"

namespace opsmith {

inline constexpr int kCannotRun = 126;
inline constexpr int kNotFound = 127;

struct Ending {
  int status = 0;               // 128 + N if signal N ended it
  bool interrupted = false;     // it was asked to stop, or its reader left; so a failure is not the command's own
  std::string start_failure{};  // the system's reason, if the status is kCannotRun or kNotFound because of one
};

// The program is sought on the PATH that `variables` leave. It inherits standard input and gets the signals that are
// sent to this process. Its output and errors pass through as they come and are added to `log`, which only this user
// can read; a log that cannot be written is given up. Call it while the process has one thread.
Ending run_in_foreground(const Command& command, const std::map<std::string, std::string>& variables,
                         const std::filesystem::path& log);

}  // namespace opsmith
