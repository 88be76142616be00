#include <charconv>

#include "os/crash.hpp"
#include "os/system_windows.hpp"

namespace opsmith {

// The system's codes for errors begin with 0xc.
std::string crash_code(int status) {
  const auto code = static_cast<DWORD>(status);
  if (code >> 28 != 0xc) return {};
  std::string digits(8, '0');
  std::to_chars(digits.data(), digits.data() + digits.size(), code, 16);
  return "exception 0x" + digits;
}

std::string crash_cause(int status) {
  switch (static_cast<DWORD>(status)) {
    case STATUS_ACCESS_VIOLATION: return "a segmentation fault";
    case STATUS_ILLEGAL_INSTRUCTION: return "an illegal instruction";
    case STATUS_INTEGER_DIVIDE_BY_ZERO: return "an arithmetic fault";
    case STATUS_STACK_OVERFLOW: return "a stack overflow";
    // Microsoft's abort() ends the process with this one.
    case STATUS_STACK_BUFFER_OVERRUN: return "an abort";
    default: return crash_code(status);
  }
}

}  // namespace opsmith
