#include <csignal>

#include "os/crash.hpp"

namespace opsmith {
namespace {

constexpr int kSignalled = 128;
constexpr int kLastSignal = 64;

}  // namespace

std::string crash_code(int status) {
  const int signal = status - kSignalled;
  return signal > 0 && signal <= kLastSignal ? "signal " + std::to_string(signal) : "";
}

std::string crash_cause(int status) {
  switch (status - kSignalled) {
    case SIGSEGV: return "a segmentation fault";
    case SIGILL: return "an illegal instruction";
    case SIGFPE: return "an arithmetic fault";
    case SIGABRT: return "an abort";
    default: return crash_code(status);
  }
}

}  // namespace opsmith
