// A mapping shows whatever is later written to its file, and raises SIGBUS past a new end. So a file is mapped only
// under a read lease (fcntl(2)): the kernel then holds back whoever opens it for writing, and signals a thread of ours,
// which puts private copies in the mappings' places before it lets the writer in.
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>
#include <cstring>
#include <future>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "os/descriptor_posix.hpp"
#include "os/input_file.hpp"

namespace opsmith {
namespace {

class LeasedMappings {
 public:
  explicit LeasedMappings(int file) : file_(file) {
    std::promise<void> asked;
    const std::future<void> answer = asked.get_future();
    watcher_ = std::make_unique<std::thread>(&LeasedMappings::watch, this, std::move(asked));
    answer.wait();
  }

  LeasedMappings(const LeasedMappings&) = delete;
  LeasedMappings& operator=(const LeasedMappings&) = delete;

  ~LeasedMappings() {
    if (getpid() == process_) {
      std::unique_lock lock(mutex_);
      // A forked child shares the lease, so closing the file might not end it.
      end_lease();
      pthread_kill(watcher_->native_handle(), kSignal);
      lock.unlock();
      watcher_->join();
    } else {
      [[maybe_unused]] const std::thread* left_in_the_parent = watcher_.release();
    }
    for (const std::span<std::byte> range : ranges_) munmap(range.data(), range.size());
  }

  const std::byte* map(uint64_t offset, size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (!is_leased_) return nullptr;
    const size_t before = offset % static_cast<size_t>(sysconf(_SC_PAGESIZE));
    void* start = mmap(nullptr, before + bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file_,
                       static_cast<off_t>(offset - before));
    if (start == MAP_FAILED) return nullptr;
    return ranges_.emplace_back(static_cast<std::byte*>(start), before + bytes).data() + before;
  }

 private:
  // It goes to the watcher alone, and would be ignored anywhere else.
  static constexpr int kSignal = SIGURG;

  void watch(std::promise<void> asked) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    sigemptyset(&signals);
    sigaddset(&signals, kSignal);

    // There is no lease on another user's file, on one that is open for writing, or on most network file systems.
    std::unique_lock lock(mutex_);
    const f_owner_ex owner = {F_OWNER_TID, static_cast<pid_t>(syscall(SYS_gettid))};
    is_leased_ = fcntl(file_, F_SETOWN_EX, &owner) == 0 && fcntl(file_, F_SETSIG, kSignal) == 0 &&
                 fcntl(file_, F_SETLEASE, F_RDLCK) == 0;
    asked.set_value();
    while (is_leased_) {
      lock.unlock();
      sigwaitinfo(&signals, nullptr);
      lock.lock();
      if (!is_leased_ || fcntl(file_, F_GETLEASE) == F_RDLCK) continue;
      for (const std::span<std::byte> range : ranges_) replace_with_copy(range);
      end_lease();
    }
  }

  // Other threads may go on reading: mremap replaces the pages in one step.
  static void replace_with_copy(std::span<std::byte> range) {
    void* copy = mmap(nullptr, range.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return;
    std::memcpy(copy, range.data(), range.size());
    mremap(copy, range.size(), range.size(), MREMAP_MAYMOVE | MREMAP_FIXED, range.data());
  }

  void end_lease() {
    if (std::exchange(is_leased_, false)) fcntl(file_, F_SETLEASE, F_UNLCK);
  }

  int file_;
  pid_t process_ = getpid();
  std::mutex mutex_;
  bool is_leased_ = false;
  std::vector<std::span<std::byte>> ranges_;
  std::unique_ptr<std::thread> watcher_;
};

}  // namespace

struct InputFile::State {
  Descriptor descriptor;
  struct stat opened = {};
  std::optional<LeasedMappings> mappings;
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

const std::byte* InputFile::map(uint64_t offset, size_t bytes) {
  if (!state_->mappings) state_->mappings.emplace(state_->descriptor.number());
  return has_changed() ? nullptr : state_->mappings->map(offset, bytes);
}

bool InputFile::has_changed() const {
  const struct stat& then = state_->opened;
  struct stat now = {};
  return fstat(state_->descriptor.number(), &now) != 0 || now.st_size != then.st_size ||
         now.st_mtim.tv_sec != then.st_mtim.tv_sec || now.st_mtim.tv_nsec != then.st_mtim.tv_nsec;
}

}  // namespace opsmith
