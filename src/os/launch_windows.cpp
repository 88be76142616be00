#include "os/launch_windows.hpp"

#include <array>
#include <memory>
#include <vector>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/windows_words.hpp"

namespace opsmith::windows {
namespace {

// PROC_THREAD_ATTRIBUTE_JOB_LIST, which MinGW's headers lack.
constexpr DWORD_PTR kJobListAttribute = 0x2000d;

void require(BOOL succeeded) {
  if (!succeeded) throw Error(reason_of(GetLastError()));
}

BOOL limit(const Handle& job, DWORD flags) {
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
  limits.BasicLimitInformation.LimitFlags = flags;
  return SetInformationJobObject(job.get(), JobObjectExtendedLimitInformation, &limits, sizeof limits);
}

Handle inheritable(HANDLE stream) {
  HANDLE copy = nullptr;
  const HANDLE self = GetCurrentProcess();
  if (stream != nullptr && stream != INVALID_HANDLE_VALUE &&
      DuplicateHandle(self, stream, self, &copy, 0, TRUE, DUPLICATE_SAME_ACCESS)) {
    return Handle(copy);
  }
  Handle nothing = open_file("NUL", GENERIC_READ | GENERIC_WRITE, OPEN_EXISTING);
  require(nothing && SetHandleInformation(nothing.get(), HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT));
  return nothing;
}

std::wstring block_of(const Variables& variables) {
  std::wstring block;
  for (const auto& [name, value] : variables) block.append(name).append(L"=").append(value).push_back(L'\0');
  return block + L'\0';
}

// Not from COMSPEC, which may name a shell with other rules of quoting.
std::string shell_path() {
  return narrow(text_from([](wchar_t* text, DWORD room) { return GetSystemDirectoryW(text, room); })) + "\\cmd.exe";
}

}  // namespace

bool NameOrder::operator()(const std::wstring& left, const std::wstring& right) const {
  return CompareStringOrdinal(left.c_str(), -1, right.c_str(), -1, TRUE) == CSTR_LESS_THAN;
}

Variables own_variables(const std::map<std::string, std::string>& changes) {
  Variables variables;
  const std::unique_ptr<wchar_t, decltype(&FreeEnvironmentStringsW)> block(GetEnvironmentStringsW(),
                                                                           FreeEnvironmentStringsW);
  for (const wchar_t* next = block.get(); next != nullptr && *next != L'\0';) {
    const std::wstring_view entry = next;
    // Each drive's current folder is kept under a name such as "=C:".
    if (const size_t equals = entry.find(L'=', 1); equals != std::wstring_view::npos) {
      variables.emplace(entry.substr(0, equals), entry.substr(equals + 1));
    }
    next += entry.size() + 1;
  }
  for (const auto& [name, value] : changes) variables[widen(name)] = widen(value);
  return variables;
}

Handle make_job() {
  Handle job(CreateJobObjectW(nullptr, nullptr));
  // The second flag keeps a crash from waiting on a dialogue box.
  if (!job || !limit(job, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION)) {
    const DWORD code = GetLastError();
    throw_system_error("cannot make a job object", code);
  }
  return job;
}

void let_job_outlive_us(const Handle& job) { limit(job, 0); }

Pipe::Pipe() {
  // It is polled, so its size bounds how fast a program can print.
  constexpr DWORD kSize = 1 << 20;
  std::array<HANDLE, 2> ends{};
  if (!CreatePipe(&ends[0], &ends[1], nullptr, kSize)) {
    const DWORD code = GetLastError();
    throw_system_error("cannot make a pipe", code);
  }
  reader = Handle(ends[0]);
  writer = Handle(ends[1]);
}

std::string Pipe::take() const {
  DWORD count = 0;
  if (!reader || !PeekNamedPipe(reader.get(), nullptr, 0, nullptr, &count, nullptr) || count == 0) return {};
  std::string bytes(count, '\0');
  if (!ReadFile(reader.get(), bytes.data(), count, &count, nullptr)) return {};
  bytes.resize(count);
  return bytes;
}

Handle launch(const Command& command, Variables variables, const Placement& placement) {
  Command resolved = command;
  const auto folders = variables.find(L"PATH");
  const auto found = find_program_on(command[0], folders == variables.end() ? "" : narrow(folders->second));
  // If there is none, the system will say why.
  if (found) resolved[0] = to_utf8(*found);
  const Invocation invocation = invocation_of(resolved, shell_path());
  if (!found && (invocation.program == shell_path() || !path_from_utf8(command[0]).has_parent_path())) {
    throw Error(reason_of(ERROR_FILE_NOT_FOUND));
  }
  if (invocation.needs_percent_variable) variables[widen(kPercentVariable)] = L"%";

  const std::array<Handle, 3> streams = {inheritable(placement.input), inheritable(placement.output),
                                         inheritable(placement.errors)};
  std::array<HANDLE, 3> inherited = {streams[0].get(), streams[1].get(), streams[2].get()};
  HANDLE job = placement.job;

  // The program is born in the job, so there is no moment at which our death would leave it behind.
  SIZE_T size = 0;
  InitializeProcThreadAttributeList(nullptr, 2, 0, &size);
  std::vector<char> memory(size);
  STARTUPINFOEXW start{};
  start.lpAttributeList = reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(memory.data());
  require(InitializeProcThreadAttributeList(start.lpAttributeList, 2, 0, &size));
  const std::unique_ptr<_PROC_THREAD_ATTRIBUTE_LIST, decltype(&DeleteProcThreadAttributeList)> attributes(
      start.lpAttributeList, DeleteProcThreadAttributeList);
  require(UpdateProcThreadAttribute(attributes.get(), 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, inherited.data(),
                                    sizeof inherited, nullptr, nullptr));
  require(UpdateProcThreadAttribute(attributes.get(), 0, kJobListAttribute, &job, sizeof job, nullptr, nullptr));
  start.StartupInfo.cb = sizeof start;
  start.StartupInfo.dwFlags = STARTF_USESTDHANDLES;
  start.StartupInfo.hStdInput = inherited[0];
  start.StartupInfo.hStdOutput = inherited[1];
  start.StartupInfo.hStdError = inherited[2];

  const std::wstring program = system_path(path_from_utf8(invocation.program));
  std::wstring line = widen(invocation.line);
  std::wstring block = block_of(variables);
  PROCESS_INFORMATION made{};
  require(CreateProcessW(program.c_str(), line.data(), nullptr, nullptr, TRUE,
                         placement.flags | CREATE_UNICODE_ENVIRONMENT | EXTENDED_STARTUPINFO_PRESENT, block.data(),
                         placement.folder, &start.StartupInfo, &made));
  CloseHandle(made.hThread);
  return Handle(made.hProcess);
}

int status_of(const Handle& process) {
  DWORD status = 1;
  GetExitCodeProcess(process.get(), &status);
  return static_cast<int>(status);
}

}  // namespace opsmith::windows
