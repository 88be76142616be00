#include "base/error.hpp"
#include "base/text.hpp"
#include "os/files.hpp"
#include "os/foreground.hpp"
#include "os/launch_windows.hpp"

namespace opsmith {

using namespace windows;

namespace {

// The console sends Ctrl-C to the command too. While this lives, we stay to see what the command makes of it.
class IgnoredKeys {
 public:
  IgnoredKeys() { SetConsoleCtrlHandler(is_key, TRUE); }
  IgnoredKeys(const IgnoredKeys&) = delete;
  IgnoredKeys& operator=(const IgnoredKeys&) = delete;
  ~IgnoredKeys() { SetConsoleCtrlHandler(is_key, FALSE); }

 private:
  static BOOL WINAPI is_key(DWORD event) { return event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT; }
};

// Then one pipe serves both, which keeps their lines in order.
bool go_together(HANDLE output, HANDLE errors) {
  const auto are_same = system_function<BOOL WINAPI(HANDLE, HANDLE)>(L"kernelbase.dll", "CompareObjectHandles");
  return (is_console(output) && is_console(errors)) || (are_same != nullptr && are_same(output, errors));
}

// Gives whether there was anything. If our own reader has left, the pipe is closed, so that the command learns of it.
bool pass_on(Pipe& source, HANDLE stream, const Handle& log) {
  const std::string bytes = source.take();
  if (log) write_all(log.get(), bytes);
  if (!write_all(stream, bytes)) source.reader = Handle();
  return !bytes.empty();
}

}  // namespace

Ending run_in_foreground(const Command& command, const std::map<std::string, std::string>& variables,
                         const std::filesystem::path& log) {
  const HANDLE own_output = GetStdHandle(STD_OUTPUT_HANDLE);
  const HANDLE own_errors = GetStdHandle(STD_ERROR_HANDLE);
  const Handle copy = open_file(log, FILE_APPEND_DATA, OPEN_ALWAYS);
  const Handle job = make_job();
  Pipe output;
  Pipe errors;
  const IgnoredKeys keys;
  Variables all = own_variables(variables);
  Handle process;
  try {
    process = launch(command, all,
                     {.job = job.get(),
                      .input = GetStdHandle(STD_INPUT_HANDLE),
                      .output = output.writer.get(),
                      .errors = (go_together(own_output, own_errors) ? output : errors).writer.get()});
  } catch (const Error& error) {
    const bool exists = find_program_on(command[0], narrow(all[L"PATH"])) || is_file(path_from_utf8(command[0]));
    return {.status = exists ? kCannotRun : kNotFound, .start_failure = error.what()};
  }

  // A pipe cannot be waited on, so the wait is short.
  constexpr DWORD kPause = 10;
  bool is_printing = false;
  for (bool has_ended = false; !has_ended;) {
    has_ended = WaitForSingleObject(process.get(), is_printing ? 0 : kPause) != WAIT_TIMEOUT;
    is_printing = pass_on(output, own_output, copy);
    is_printing = pass_on(errors, own_errors, copy) || is_printing;
  }
  // A server that the command started on purpose, such as a compiler cache, lives on.
  let_job_outlive_us(job);
  const int status = status_of(process);
  return {.status = status,
          .interrupted = static_cast<DWORD>(status) == STATUS_CONTROL_C_EXIT || !output.reader || !errors.reader};
}

}  // namespace opsmith
