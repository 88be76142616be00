// Sums up a check that runs in another process.
#pragma once

#include <chrono>
#include <string>

#include "os/process.hpp"

namespace opsmith::check {

// A check prints this when it has passed. Its exit status is not enough, because an op may call exit(0).
inline constexpr const char* kPassed = "the check passed";

// Empty if the command passed, else one line: its last "error: ", or how it crashed, or that it took too long.
std::string verdict_of(const Command& command, std::chrono::milliseconds timeout);

}  // namespace opsmith::check
