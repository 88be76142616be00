// What a command-line program needs from the system.
#pragma once

#include <cstdio>
#include <memory>

namespace opsmith {

bool is_terminal(std::FILE* stream);

// While it lives, Ctrl-C and polite requests to stop are held back, so that the program can clean up first. They take
// effect when it is destroyed. Make it before any thread.
class DeferredInterrupt {
 public:
  DeferredInterrupt();
  DeferredInterrupt(const DeferredInterrupt&) = delete;
  DeferredInterrupt& operator=(const DeferredInterrupt&) = delete;
  ~DeferredInterrupt();

  bool requested() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace opsmith
