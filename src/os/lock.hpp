#pragma once

#include <filesystem>
#include <memory>

namespace opsmith {

// A lock between threads and processes. The system holds it, so it dies with its owner and is never stale.
class FileLock {
 public:
  enum class Attempt { kTaken, kBusy, kUnsupported };

  // Creates the file if need be, and does not take the lock. Throws Error.
  explicit FileLock(const std::filesystem::path& file);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  // Does not wait. Some network file systems have no locks.
  Attempt try_take();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace opsmith
