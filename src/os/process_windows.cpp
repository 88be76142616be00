#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/launch_windows.hpp"

namespace opsmith {

using namespace windows;

namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct Child {
  size_t id;
  Handle process;
  Pipe pipe;
  std::string output;
};

bool has_console() { return GetConsoleOutputCP() != 0; }

// That of our console, or else the one that a new console starts with.
UINT code_page_of_children() {
  DWORD page = GetConsoleOutputCP();
  if (page != 0) return page;
  // Not GetOEMCP: the program's manifest makes that UTF-8, for this process alone.
  GetLocaleInfoW(LOCALE_SYSTEM_DEFAULT, LOCALE_IDEFAULTCODEPAGE | LOCALE_RETURN_NUMBER,
                 reinterpret_cast<wchar_t*>(&page), sizeof page / sizeof(wchar_t));
  return page != 0 ? page : CP_OEMCP;
}

// Microsoft's tools print in the console's code page. Output with a null in it is UTF-16 or no text, and stays as it
// is.
std::string as_utf8(std::string output) {
  const bool is_utf8 = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, output.data(),
                                           static_cast<int>(output.size()), nullptr, 0) > 0;
  if (is_utf8 || output.find('\0') != std::string::npos) return output;
  return narrow(widen(output, code_page_of_children()));
}

// Gives whether there was any.
bool collect_output(Child& child) {
  const std::string bytes = child.pipe.take();
  child.output.append(bytes, 0, kMostOutput - child.output.size());
  return !bytes.empty();
}

// A pipe cannot be waited on, so the wait is short.
void wait_for_an_end(const std::vector<Child>& children, Clock::time_point deadline) {
  const auto pause = static_cast<DWORD>(
      std::clamp(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()), 0ms, 20ms).count());
  std::vector<HANDLE> processes;
  for (const Child& child : children) {
    if (processes.size() < MAXIMUM_WAIT_OBJECTS) processes.push_back(child.process.get());
  }
  if (processes.empty()) {
    Sleep(pause);
  } else {
    WaitForMultipleObjects(static_cast<DWORD>(processes.size()), processes.data(), FALSE, pause);
  }
}

bool is_empty(const Handle& job) {
  JOBOBJECT_BASIC_ACCOUNTING_INFORMATION counts{};
  QueryInformationJobObject(job.get(), JobObjectBasicAccountingInformation, &counts, sizeof counts, nullptr);
  return counts.ActiveProcesses == 0;
}

}  // namespace

struct ProcessGroup::State {
  Variables variables;
  std::filesystem::path folder;
  Handle job = make_job();
  std::vector<Child> children;
};

ProcessGroup::ProcessGroup(const std::filesystem::path& temporary, const std::map<std::string, std::string>& variables,
                           const std::filesystem::path& folder)
    : state_(std::make_unique<State>()) {
  state_->folder = folder;
  state_->variables = own_variables(variables);
  if (temporary.empty()) return;
  for (const wchar_t* name : {L"TMP", L"TEMP", L"TMPDIR"}) state_->variables[name] = temporary.native();
}

// It waits a little, because the files that the programs have open cannot be removed until they are gone.
ProcessGroup::~ProcessGroup() {
  TerminateJobObject(state_->job.get(), 1);
  const Clock::time_point deadline = Clock::now() + 2s;
  while (!is_empty(state_->job) && Clock::now() < deadline) Sleep(1);
}

void ProcessGroup::start(size_t id, const Command& command) try {
  Pipe pipe;
  // Ctrl-C is for us to act on; and under a windowed program, each child would open a console window.
  const DWORD flags = has_console() ? CREATE_NEW_PROCESS_GROUP : CREATE_NO_WINDOW;
  Handle process = launch(command, state_->variables,
                          {.job = state_->job.get(),
                           .output = pipe.writer.get(),
                           .errors = pipe.writer.get(),
                           .flags = flags,
                           .folder = state_->folder.empty() ? nullptr : state_->folder.c_str()});
  state_->children.push_back({id, std::move(process), std::move(pipe), {}});
} catch (const Error& error) {
  throw Error("cannot run " + command[0] + ": " + error.what());
}

size_t ProcessGroup::running() const { return state_->children.size(); }

std::optional<Finished> ProcessGroup::wait_for_any(std::chrono::milliseconds timeout) {
  std::vector<Child>& children = state_->children;
  const Clock::time_point deadline = Clock::now() + timeout;
  while (true) {
    bool is_printing = false;
    for (auto child = children.begin(); child != children.end(); ++child) {
      const bool has_ended = WaitForSingleObject(child->process.get(), 0) == WAIT_OBJECT_0;
      is_printing = collect_output(*child) || is_printing;
      if (!has_ended) continue;
      Finished finished{child->id, status_of(child->process), as_utf8(std::move(child->output))};
      children.erase(child);
      return finished;
    }
    if (Clock::now() >= deadline) return std::nullopt;
    if (!is_printing) wait_for_an_end(children, deadline);
  }
}

}  // namespace opsmith
