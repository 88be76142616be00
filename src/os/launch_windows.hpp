// Starting a program, for both ProcessGroup and run_in_foreground.
#pragma once

#include <map>
#include <string>

#include "os/process.hpp"
#include "os/system_windows.hpp"

namespace opsmith::windows {

// The order that the system wants variables in, which ignores case.
struct NameOrder {
  bool operator()(const std::wstring& left, const std::wstring& right) const;
};
using Variables = std::map<std::wstring, std::wstring, NameOrder>;

// This process's, with the changes over them.
Variables own_variables(const std::map<std::string, std::string>& changes = {});

// What runs in a job, at any depth, is killed when its handle closes, as it does however this process ends.
Handle make_job();
void let_job_outlive_us(const Handle& job);

struct Pipe {
  Pipe();

  // What waits in it now. It never blocks, since a program's child may keep the pipe open after the program has ended.
  std::string take() const;

  Handle reader;
  Handle writer;
};

// A null stream is the null device. The program inherits these three and no other handle.
struct Placement {
  HANDLE job = nullptr;
  HANDLE input = nullptr;
  HANDLE output = nullptr;
  HANDLE errors = nullptr;
  DWORD flags = 0;
  const wchar_t* folder = nullptr;  // to start in; null is ours
};

// Gives the process. Throws Error with the reason alone.
Handle launch(const Command& command, Variables variables, const Placement& placement);

int status_of(const Handle& process);

}  // namespace opsmith::windows
