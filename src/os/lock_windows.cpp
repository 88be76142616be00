#include "base/text.hpp"
#include "os/lock.hpp"
#include "os/system_windows.hpp"

namespace opsmith {

using namespace windows;

struct FileLock::State {
  Handle file;
  bool is_taken = false;
};

// Reading is enough for a lock, and in a shared folder the file may be another user's.
FileLock::FileLock(const std::filesystem::path& file) : state_(std::make_unique<State>()) {
  const std::string failure = "cannot open " + to_utf8(file);
  constexpr DWORD kLongestPause = 256;
  for (DWORD pause = 1;; pause *= 2) {
    Handle opened = open_file(file, GENERIC_READ, OPEN_ALWAYS);
    if (opened) {
      state_->file = std::move(opened);
      return;
    }
    // A file that was removed while open is "denied" until its last handle closes.
    const DWORD code = GetLastError();
    if (code != ERROR_ACCESS_DENIED || pause > kLongestPause) throw_system_error(failure, code);
    Sleep(pause);
  }
}

// Closing alone releases it only when the system gets round to it.
FileLock::~FileLock() {
  OVERLAPPED start{};
  if (state_->is_taken) UnlockFileEx(state_->file.get(), 0, 1, 0, &start);
}

FileLock::Attempt FileLock::try_take() {
  OVERLAPPED start{};
  state_->is_taken =
      state_->is_taken ||
      LockFileEx(state_->file.get(), LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &start);
  if (state_->is_taken) return Attempt::kTaken;
  return GetLastError() == ERROR_LOCK_VIOLATION ? Attempt::kBusy : Attempt::kUnsupported;
}

}  // namespace opsmith
