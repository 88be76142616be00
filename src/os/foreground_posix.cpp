#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "os/descriptor_posix.hpp"
#include "os/foreground.hpp"

namespace opsmith {
namespace {

constexpr std::array kPassedOn = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};

struct Channel {
  Descriptor reader;
  Descriptor writer;

  Channel() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_system_error("cannot make a pipe");
    reader = Descriptor(ends[0]);
    writer = Descriptor(ends[1]);
  }
};

bool write_all(int stream, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(stream, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(static_cast<size_t>(count));
    } else if (pollfd room{stream, POLLOUT, 0}; errno == EAGAIN) {
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

// Then one pipe serves both, which keeps their lines in order.
bool errors_go_with_output() {
  struct stat output = {};
  struct stat errors = {};
  return fstat(STDOUT_FILENO, &output) == 0 && fstat(STDERR_FILENO, &errors) == 0 && output.st_dev == errors.st_dev &&
         output.st_ino == errors.st_ino;
}

// Gives the bytes moved. If our own reader has left, the pipe is closed, so that the command learns of it as usual.
size_t pass_on(Descriptor& source, int stream, const Descriptor& log) {
  std::string bytes;
  const bool has_more = source.read_into(bytes) > 0;
  if (log) write_all(log.number(), bytes);
  if (!has_more || !write_all(stream, bytes)) source = Descriptor();
  return bytes.size();
}

// After `stop` closes it takes only what waits in the pipes, since a server that the command started may hold them.
void relay(Descriptor& output, Descriptor& errors, const Descriptor& stop, const Descriptor& log) {
  while (true) {
    std::array<pollfd, 3> news = {
        {{output.number(), POLLIN, 0}, {errors.number(), POLLIN, 0}, {stop.number(), POLLIN, 0}}};
    if (poll(news.data(), news.size(), -1) < 0) continue;
    if (news[2].revents != 0) break;
    if (news[0].revents != 0) pass_on(output, STDOUT_FILENO, log);
    if (news[1].revents != 0) pass_on(errors, STDERR_FILENO, log);
  }
  for (const auto& [source, stream] : {std::pair(&output, STDOUT_FILENO), std::pair(&errors, STDERR_FILENO)}) {
    int left = 0;
    if (*source) ioctl(source->number(), FIONREAD, &left);
    while (*source && left > 0) left -= static_cast<int>(pass_on(*source, stream, log));
  }
}

// While it lives, the signals to pass on and SIGCHLD wait to be taken, and a broken pipe is only an error code.
class HeldSignals {
 public:
  HeldSignals() {
    // Where SIGCHLD is ignored, the command's status would be lost.
    static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
    sigemptyset(&awaited_);
    sigaddset(&awaited_, SIGCHLD);
    for (const int signal : kPassedOn) {
      struct sigaction action = {};
      sigaction(signal, nullptr, &action);
      if (action.sa_handler != SIG_IGN) sigaddset(&awaited_, signal);
    }
    sigset_t blocked = awaited_;
    sigaddset(&blocked, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals() { release(); }

  void release() const { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

  Ending wait_for(pid_t child) const {
    Ending ending;
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
      siginfo_t news{};
      if (sigwaitinfo(&awaited_, &news) < 0 || news.si_signo == SIGCHLD) continue;
      ending.interrupted = ending.interrupted || (news.si_signo != SIGUSR1 && news.si_signo != SIGUSR2);
      // A key press has reached the command already, through the terminal.
      if (news.si_code != SI_KERNEL || news.si_signo == SIGHUP) kill(child, news.si_signo);
    }
    const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    ending.status = signal != 0 ? 128 + signal : WEXITSTATUS(status);
    ending.interrupted = ending.interrupted || signal == SIGPIPE || signal == SIGINT || signal == SIGTERM;
    return ending;
  }

 private:
  sigset_t awaited_{};
  sigset_t previous_{};
};

// Returns only if it fails, with errno set.
void become(Command command, const std::map<std::string, std::string>& variables) {
  // SIGKILL cannot be passed on.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Python ignores this one, and hands that down to us.
  static_cast<void>(std::signal(SIGXFSZ, SIG_DFL));
  // Our caller may hold interrupts back as well.
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
}

}  // namespace

Ending run_in_foreground(const Command& command, const std::map<std::string, std::string>& variables,
                         const std::filesystem::path& log) {
  const bool together = errors_go_with_output();
  const Descriptor copy(open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  Channel output;
  Channel errors;
  Channel failure;
  Channel stop;
  const HeldSignals signals;
  const pid_t child = fork();
  if (child < 0) throw_system_error("cannot start " + command[0]);
  if (child == 0) {
    dup2(output.writer.number(), STDOUT_FILENO);
    dup2((together ? output : errors).writer.number(), STDERR_FILENO);
    become(command, variables);
    const int code = errno;
    write_all(failure.writer.number(), std::generic_category().message(code));
    _exit(code == ENOENT || code == ENOTDIR ? kNotFound : kCannotRun);
  }
  for (Channel* channel : {&output, &errors, &failure}) channel->writer = Descriptor();

  // On a thread of its own, so that signals are passed on even while our reader stalls.
  std::thread relaying([&] { relay(output.reader, errors.reader, stop.reader, copy); });
  Ending ending = signals.wait_for(child);
  stop.writer = Descriptor();
  signals.release();
  relaying.join();
  failure.reader.read_into(ending.start_failure);
  return ending;
}

}  // namespace opsmith
