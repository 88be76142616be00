#include <fcntl.h>
#include <io.h>

#include <atomic>

#include "os/console.hpp"
#include "os/system_windows.hpp"

namespace opsmith {

using namespace windows;

namespace {

HANDLE handle_of(std::FILE* stream) { return reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(stream))); }

// The system's handler is given no pointer, so this cannot live in the object.
struct Interrupts {
  std::atomic<int> holders = 0;
  std::atomic<bool> requested = false;
};

Interrupts& interrupts() {
  static Interrupts state;
  return state;
}

BOOL WINAPI note_interrupt(DWORD event) {
  interrupts().requested = true;
  // When the window closes, the process ends as soon as this returns, or else after a few seconds.
  if (event != CTRL_C_EVENT && event != CTRL_BREAK_EVENT) Sleep(INFINITE);
  return TRUE;
}

}  // namespace

std::vector<std::string> start_program(int count, NativeLetter** words) {
  // Text mode would stop at a Ctrl-Z and break UTF-16.
  if (!is_terminal(stdin)) static_cast<void>(_setmode(_fileno(stdin), _O_BINARY));
  std::vector<std::string> arguments;
  for (int index = 1; index < count; ++index) arguments.push_back(narrow(words[index]));
  return arguments;
}

// _isatty would say yes to NUL too.
bool is_terminal(std::FILE* stream) { return is_console(handle_of(stream)); }

bool enable_colour(std::FILE* stream) {
  DWORD mode = 0;
  return GetConsoleMode(handle_of(stream), &mode) &&
         SetConsoleMode(handle_of(stream), mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
}

// A console takes UTF-16 whatever its code page, which is the shell's too and so not ours to change.
bool write_text(std::FILE* stream, std::string_view text) {
  if (!is_terminal(stream)) {
    return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
  }
  const std::wstring wide = widen(text);
  DWORD count = 0;
  for (std::wstring_view left = wide; !left.empty(); left.remove_prefix(count)) {
    if (!WriteConsoleW(handle_of(stream), left.data(), static_cast<DWORD>(left.size()), &count, nullptr)) return false;
  }
  return true;
}

struct DeferredInterrupt::State {};

DeferredInterrupt::DeferredInterrupt() {
  if (interrupts().holders++ == 0) SetConsoleCtrlHandler(note_interrupt, TRUE);
}

DeferredInterrupt::~DeferredInterrupt() {
  if (--interrupts().holders > 0) return;
  if (requested()) ExitProcess(STATUS_CONTROL_C_EXIT);
  SetConsoleCtrlHandler(note_interrupt, FALSE);
}

bool DeferredInterrupt::requested() const { return interrupts().requested; }

}  // namespace opsmith
