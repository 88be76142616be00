#include <fcntl.h>
#include <sys/file.h>

#include "os/descriptor_posix.hpp"
#include "os/lock.hpp"

namespace opsmith {

struct FileLock::State {
  Descriptor file;
};

FileLock::FileLock(const std::filesystem::path& file) : state_(std::make_unique<State>()) {
  const std::string failure = "cannot open " + file.string();
  state_->file = Descriptor(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644));
  // In a shared folder the file may be another user's. Reading is enough for a lock, except on NFS.
  if (!state_->file && errno == EACCES) {
    state_->file = Descriptor(open(file.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0644));
  }
  if (!state_->file) throw_system_error(failure);
}

// Closing is not enough: a child forked meanwhile, such as a data loader's worker, shares the descriptor.
FileLock::~FileLock() { flock(state_->file.number(), LOCK_UN); }

FileLock::Attempt FileLock::try_take() {
  if (flock(state_->file.number(), LOCK_EX | LOCK_NB) == 0) return Attempt::kTaken;
  return errno == EWOULDBLOCK || errno == EINTR ? Attempt::kBusy : Attempt::kUnsupported;
}

}  // namespace opsmith
