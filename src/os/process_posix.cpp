#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <string_view>
#include <thread>

#include "os/descriptor_posix.hpp"
#include "os/process.hpp"

namespace opsmith {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct Pipe {
  Descriptor read_end;
  Descriptor write_end;
};

Pipe make_pipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw_system_error("cannot make a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::vector<char*> null_terminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::transform(strings.begin(), strings.end(), pointers.begin(),
                 [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

std::vector<std::string> environment_with(const std::filesystem::path& temporary,
                                          std::map<std::string, std::string> changes) {
  if (!temporary.empty()) changes["TMPDIR"] = temporary.string();
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (!changes.contains(std::string(text.substr(0, text.find('='))))) variables.emplace_back(text);
  }
  for (const auto& [name, value] : changes) variables.push_back(name + "=" + value);
  return variables;
}

// A stream with no descriptor is /dev/null. Group 0 is a new one.
struct Placement {
  pid_t group = 0;
  int input = -1;
  int output = -1;
};

pid_t spawn(const Command& command, const std::vector<std::string>& environment, const Placement& placement) {
  const std::vector<char*> arguments = null_terminated(command);
  const std::vector<char*> variables = null_terminated(environment);

  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO, STDIN_FILENO}) {
    const int source = stream == STDIN_FILENO ? placement.input : placement.output;
    if (source >= 0) {
      posix_spawn_file_actions_adddup2(&streams, source, stream);
    } else {
      posix_spawn_file_actions_addopen(&streams, stream, "/dev/null", O_RDWR, 0);
    }
  }

  // Python ignores some signals, and its children would inherit that.
  sigset_t signals;
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  posix_spawnattr_setpgroup(&attributes, placement.group);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);

  pid_t child = 0;
  const int code = posix_spawn(&child, arguments[0], &streams, &attributes, arguments.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&streams);
  if (code != 0) throw_system_error("cannot run " + command[0], code);
  return child;
}

constexpr int kLostStatus = -1;

// Nothing while it runs. The status is lost in a process that ignores SIGCHLD.
std::optional<int> reap_if_ended(pid_t child) {
  int status = 0;
  const pid_t ended = waitpid(child, &status, WNOHANG);
  if (ended == 0) return std::nullopt;
  if (ended < 0) return kLostStatus;
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

// A process that is stuck in a driver or on a dead mount does not die even of SIGKILL.
void reap_killed(pid_t child, Clock::time_point deadline) {
  while (!reap_if_ended(child) && Clock::now() < deadline) std::this_thread::sleep_for(200us);
}

struct Child {
  size_t id;
  pid_t pid;
  Descriptor stream;  // closed at its end
  std::string output;
};

// Takes what waits in the pipe. The count is bounded, since a writer may never pause.
void collect_output(Child& child) {
  constexpr int kMostReads = 64;
  pollfd stream{child.stream.number(), POLLIN, 0};
  for (int reads = 0; reads < kMostReads && child.stream && poll(&stream, 1, 0) > 0; ++reads) {
    if (child.stream.read_into(child.output) <= 0) child.stream = Descriptor();
    if (child.output.size() > kMostOutput) child.output.resize(kMostOutput);
  }
}

// A program's end usually closes its pipe, but it may close the pipe first, or leave it to a child that lives on.
void wait_for_news(const std::vector<Child>& children, Clock::time_point deadline) {
  auto pause = std::clamp(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()), 0ms, 100ms);
  std::vector<pollfd> streams;
  streams.reserve(children.size());
  for (const Child& child : children) {
    streams.push_back({child.stream.number(), POLLIN, 0});
    if (!child.stream) pause = std::min(pause, 1ms);
  }
  poll(streams.data(), streams.size(), static_cast<int>(pause.count()));
}

}  // namespace

struct ProcessGroup::State {
  std::vector<std::string> environment;
  Command launcher;
  Descriptor lifeline;
  pid_t leader = 0;
  std::vector<Child> children;
};

// The group's leader waits for the end of a pipe that only this process writes to, then kills the group. That covers
// SIGKILL and grandchildren, which neither a signal handler nor PR_SET_PDEATHSIG does.
ProcessGroup::ProcessGroup(const std::filesystem::path& temporary, const std::map<std::string, std::string>& variables,
                           const std::filesystem::path& folder)
    : state_(std::make_unique<State>()) {
  // posix_spawn cannot change the folder before glibc 2.29. The shell gets each word as a parameter, never as code.
  if (!folder.empty()) state_->launcher = {"/bin/sh", "-c", R"(cd -P "$0" && exec "$@")", folder.string()};
  state_->environment = environment_with(temporary, variables);
  Pipe lifeline = make_pipe();
  state_->leader = spawn({"/bin/sh", "-c", "read line; kill -s KILL 0"}, {}, {.input = lifeline.read_end.number()});
  state_->lifeline = std::move(lifeline.write_end);
}

ProcessGroup::~ProcessGroup() {
  kill(-state_->leader, SIGKILL);
  // One may have left the group.
  for (const Child& child : state_->children) kill(child.pid, SIGKILL);
  const Clock::time_point deadline = Clock::now() + 2s;
  for (const Child& child : state_->children) reap_killed(child.pid, deadline);
  reap_killed(state_->leader, deadline);
}

void ProcessGroup::start(size_t id, const Command& command) {
  Pipe output = make_pipe();
  Command launched = state_->launcher;
  launched.insert(launched.end(), command.begin(), command.end());
  const pid_t pid =
      spawn(launched, state_->environment, {.group = state_->leader, .output = output.write_end.number()});
  state_->children.push_back({id, pid, std::move(output.read_end), {}});
}

size_t ProcessGroup::running() const { return state_->children.size(); }

std::optional<Finished> ProcessGroup::wait_for_any(std::chrono::milliseconds timeout) {
  std::vector<Child>& children = state_->children;
  const Clock::time_point deadline = Clock::now() + timeout;
  while (true) {
    for (auto child = children.begin(); child != children.end(); ++child) {
      const std::optional<int> status = reap_if_ended(child->pid);
      collect_output(*child);
      if (!status) continue;
      Finished finished{child->id, *status, std::move(child->output)};
      children.erase(child);
      if (status == kLostStatus) throw Error("cannot learn how a program ended, because this process ignores SIGCHLD");
      return finished;
    }
    if (Clock::now() >= deadline) return std::nullopt;
    wait_for_news(children, deadline);
  }
}

}  // namespace opsmith
