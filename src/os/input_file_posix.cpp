#include <fcntl.h>
#include <sys/stat.h>

#include "os/descriptor_posix.hpp"
#include "os/input_file.hpp"

namespace opsmith {

struct InputFile::State {
  Descriptor descriptor;
  struct stat opened = {};
};

InputFile::InputFile(const std::filesystem::path& file) : path_(file), state_(std::make_unique<State>()) {
  const std::string failure = "cannot read " + file.string();
  // Opening a pipe would otherwise wait for a writer.
  state_->descriptor = Descriptor(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (!state_->descriptor || fstat(state_->descriptor.number(), &state_->opened) != 0) throw_system_error(failure);
  if (!S_ISREG(state_->opened.st_mode)) throw Error(failure + ": it is a folder, a pipe or a device, not a plain file");
  size_ = static_cast<uint64_t>(state_->opened.st_size);
}

InputFile::~InputFile() = default;

void InputFile::read(uint64_t offset, size_t bytes, void* to) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(state_->descriptor.number(), static_cast<char*>(to) + done, bytes - done,
                                static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) throw_system_error("cannot read " + path_.string());
    if (count == 0) throw Error(path_.string() + " was cut short while it was read");
    if (count > 0) done += static_cast<size_t>(count);
  }
}

bool InputFile::has_changed() const {
  const struct stat& then = state_->opened;
  struct stat now = {};
  return fstat(state_->descriptor.number(), &now) != 0 || now.st_size != then.st_size ||
         now.st_mtim.tv_sec != then.st_mtim.tv_sec || now.st_mtim.tv_nsec != then.st_mtim.tv_nsec;
}

}  // namespace opsmith
