#include "runtime/thread_pool.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "os/process_id.hpp"

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace opsmith::runtime {
namespace {

// Waking a sleeping thread takes as long as a small kernel, so workers stay awake across the gaps of a decode step.
constexpr std::chrono::microseconds kStayAwake(500);
constexpr int kSpinsBetweenYields = 64;

// Waits a few microseconds at most, then offers the core to others: the awaited thread may be queueing for it.
template <class Condition>
bool spin_briefly(const Condition& is_met) {
  for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
    if (is_met()) return true;
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

// A thread that runs the ranges that it is handed, one at a time.
class Worker {
 public:
  Worker() : thread_([this] { serve(); }) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    announce(State::kStopping);
    thread_.join();
  }

  void start(const Loop& loop, int32_t part, int32_t parts) {
    loop_ = loop;
    part_ = part;
    parts_ = parts;
    announce(State::kWorking);
  }

  void finish() const {
    while (!spin_briefly([this] { return state_.load() == State::kIdle; })) {
    }
  }

 private:
  enum class State : uint8_t { kIdle, kWorking, kStopping };

  // Each side writes its own flag and then reads the other's, so that a wake-up cannot be lost.
  void announce(State state) {
    state_.store(state);
    if (!asleep_.load()) return;
    const std::scoped_lock lock(mutex_);
    woken_.notify_one();
  }

  State await_orders() {
    const auto has_orders = [this] { return state_.load() != State::kIdle; };
    const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
    while (!spin_briefly(has_orders)) {
      if (std::chrono::steady_clock::now() < bedtime) continue;
      std::unique_lock lock(mutex_);
      asleep_.store(true);
      woken_.wait(lock, has_orders);
      asleep_.store(false);
    }
    return state_.load();
  }

  void serve() {
    while (await_orders() == State::kWorking) {
      loop_.run_part(part_, parts_);
      state_.store(State::kIdle);
    }
  }

  // An order fits the one cache line that the worker polls.
  alignas(64) std::atomic<State> state_ = State::kIdle;
  std::atomic<bool> asleep_ = false;
  int32_t part_ = 0;
  int32_t parts_ = 0;
  Loop loop_;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::thread thread_;  // last, as it starts at once
};

}  // namespace

// The workers of one process. A forked child abandons its parent's crew, whose threads and locks it does not have.
class ThreadPool::Crew {
 public:
  bool is_of_this_process() const { return process_ == process_id(); }

  // False if another loop is running.
  bool try_run(const Loop& loop, int32_t wanted_parts) {
    if (busy_.exchange(true)) return false;
    const int32_t helpers = hire(wanted_parts - 1);
    for (int32_t index = 0; index < helpers; ++index) workers_[index]->start(loop, index + 1, helpers + 1);
    loop.run_part(0, helpers + 1);
    for (int32_t index = 0; index < helpers; ++index) workers_[index]->finish();
    busy_.store(false);
    return true;
  }

 private:
  // Returns fewer than `wanted` where the system refuses more threads.
  int32_t hire(int32_t wanted) {
    try {
      while (std::ssize(workers_) < wanted) workers_.push_back(std::make_unique<Worker>());
      return wanted;
    } catch (const std::exception&) {
      return static_cast<int32_t>(workers_.size());
    }
  }

  int64_t process_ = process_id();
  std::atomic<bool> busy_ = false;
  std::vector<std::unique_ptr<Worker>> workers_;
};

ThreadPool::ThreadPool(int32_t size) : size_(std::max(size, 1)) {}

ThreadPool::~ThreadPool() {
  const Crew* crew = crew_.load();
  if (crew != nullptr && crew->is_of_this_process()) delete crew;
}

Threads ThreadPool::threads() {
  const auto parallel_for = [](void* pool, int64_t count, int64_t grain, OpsmithTask task, void* closure) {
    static_cast<ThreadPool*>(pool)->run({count, grain, task, closure});
  };
  return {size_, parallel_for, this};
}

void ThreadPool::run(const Loop& loop) noexcept {
  const int32_t parts = loop.parts(size_);
  Crew* crew = parts > 1 ? crew_of_this_process() : nullptr;
  if (crew == nullptr || !crew->try_run(loop, parts)) loop.run_part(0, 1);
}

// Null when memory has run out.
ThreadPool::Crew* ThreadPool::crew_of_this_process() noexcept {
  Crew* crew = crew_.load();
  if (crew != nullptr && crew->is_of_this_process()) return crew;
  std::unique_ptr<Crew> fresh(new (std::nothrow) Crew);
  return crew_.compare_exchange_strong(crew, fresh.get()) ? fresh.release() : crew;
}

}  // namespace opsmith::runtime
