// A program that does as its first argument says, since Windows has no /bin/sh.
#include "base/text.hpp"
#include "os/console.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/foreground.hpp"
#include "os/lock.hpp"
#include "os/system_windows.hpp"

using namespace opsmith;

namespace {

void print(const std::string& bytes, DWORD stream = STD_OUTPUT_HANDLE) {
  windows::write_all(GetStdHandle(stream), bytes);
}

// In no job of our making, and with our streams.
void start_own_child(const std::string& line) {
  std::wstring wide = windows::widen(line);
  STARTUPINFOW start{};
  start.cb = sizeof start;
  PROCESS_INFORMATION made{};
  CreateProcessW(nullptr, wide.data(), nullptr, nullptr, TRUE, 0, nullptr, nullptr, &start, &made);
}

void hold(const std::string& lock_file) {
  FileLock lock(path_from_utf8(lock_file));
  if (lock.try_take() == FileLock::Attempt::kTaken) write_file(path_from_utf8(lock_file + ".held"), "");
  Sleep(INFINITE);
}

int obey(const std::string& order, const std::vector<std::string>& words) {
  if (order == "echo") {
    for (const std::string& word : words) print("[" + word + "]");
  } else if (order == "say") {
    print(words[0]);
    print(words[1], STD_ERROR_HANDLE);
    return std::stoi(words[2]);
  } else if (order == "variable") {
    print(environment_variable(words[0].c_str()));
  } else if (order == "flood") {
    print(std::string(std::stoul(words[0]), 'x'));
  } else if (order == "legacy") {
    char text[8] = {};
    WideCharToMultiByte(GetConsoleOutputCP(), 0, L"20°", -1, text, sizeof text, nullptr, nullptr);
    print(text);
  } else if (order == "signal") {
    SetEvent(reinterpret_cast<HANDLE>(std::stoull(words[0])));
  } else if (order == "crash") {
    SetErrorMode(SEM_NOGPFAULTERRORBOX);
    RaiseException(STATUS_ACCESS_VIOLATION, EXCEPTION_NONCONTINUABLE, 0, nullptr);
  } else if (order == "hold") {
    hold(words[0]);
  } else if (order == "leave") {
    start_own_child(words[0]);
    print("left");
  } else if (order == "own") {
    ProcessGroup group;
    group.start(0, Command(words.begin() + 1, words.end()));
    while (!is_file(path_from_utf8(words[0]))) Sleep(10);
    TerminateProcess(GetCurrentProcess(), 9);
  } else if (order == "foreground") {
    return run_in_foreground(Command(words.begin() + 1, words.end()), {}, path_from_utf8(words[0])).status;
  }
  return 0;
}

}  // namespace

int wmain(int count, wchar_t** words) {
  const std::vector<std::string> arguments = start_program(count, words);
  return obey(arguments.at(0), {arguments.begin() + 1, arguments.end()});
}
