#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "os/console.hpp"

namespace opsmith {
namespace {

constexpr std::array kInterrupts = {SIGINT, SIGTERM, SIGHUP};

}  // namespace

std::vector<std::string> start_program(int count, NativeLetter** words) { return {words + 1, words + count}; }

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

bool enable_colour(std::FILE* stream) { return is_terminal(stream); }

bool write_text(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
}

struct DeferredInterrupt::State {
  sigset_t deferred;
  sigset_t previous;
};

DeferredInterrupt::DeferredInterrupt() : state_(std::make_unique<State>()) {
  sigemptyset(&state_->deferred);
  for (const int signal : kInterrupts) {
    // A blocked signal stays pending even where it is ignored, as SIGHUP is under nohup.
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&state_->deferred, signal);
  }
  pthread_sigmask(SIG_BLOCK, &state_->deferred, &state_->previous);
}

DeferredInterrupt::~DeferredInterrupt() { pthread_sigmask(SIG_SETMASK, &state_->previous, nullptr); }

bool DeferredInterrupt::requested() const {
  sigset_t pending;
  sigpending(&pending);
  return std::any_of(kInterrupts.begin(), kInterrupts.end(), [&](int signal) {
    return sigismember(&pending, signal) == 1 && sigismember(&state_->deferred, signal) == 1;
  });
}

}  // namespace opsmith
