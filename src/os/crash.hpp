// What a program's exit status says of a crash. Both are empty if it says nothing of one.
#pragma once

#include <string>

namespace opsmith {

// "signal 11", or "exception 0xc0000005"
std::string crash_code(int status);

// "a segmentation fault" for the common kinds, and the code for others.
std::string crash_cause(int status);

}  // namespace opsmith
