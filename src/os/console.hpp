// What a command-line program needs from the system.
#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

#ifdef _WIN32
using NativeLetter = wchar_t;
#else
using NativeLetter = char;
#endif

// Takes what `main` or `wmain` was given, and gives the arguments in UTF-8. From then on, standard input gives bytes.
std::vector<std::string> start_program(int count, NativeLetter** words);

bool is_terminal(std::FILE* stream);

// True if the stream is a terminal that now takes the escape sequences for colour.
bool enable_colour(std::FILE* stream);

// Writes UTF-8 at once. False on failure.
bool write_text(std::FILE* stream, std::string_view text);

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
