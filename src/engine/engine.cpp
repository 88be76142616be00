#include "engine/engine.hpp"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <random>
#include <string>
#include <utility>

#include "engine/intake.hpp"
#include "engine/mailbox.hpp"
#include "engine/step_loop.hpp"
#include "os/process_id.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

std::mt19937_64 fresh_entropy() {
  std::random_device device;
  return std::mt19937_64(uint64_t{device()} << 32 | device());
}

}  // namespace

// While `stepping`, the loop belongs to the thread that runs it, and the others leave their changes for it to apply.
// So the mutex, which guards everything else, is never held during a step.
class Engine::State {
 public:
  State(const Engine& engine, runtime::Stream stream, RequestId first)
      : loop(engine.model_, *engine.allocator_, std::move(stream), engine.options_), first_id(first), next_id(first) {
    loop.read_stats(stats);
  }

  // With the mutex held.
  void apply_changes() {
    if (stepping) return;
    for (const std::vector<SequencePtr>& samples : std::exchange(added, {})) loop.add(samples);
    for (const SequencePtr& sequence : std::exchange(aborted, {})) loop.end(*sequence);
    loop.read_stats(stats);
  }

  // Runs a step, or waits for the one that is running.
  void advance(std::unique_lock<std::mutex>& lock, const runtime::Resources& resources) {
    if (stepping) {
      stepped.wait(lock, [&, seen = turns] { return turns != seen; });
      return;
    }
    stepping = true;
    lock.unlock();
    std::exception_ptr exception;
    try {
      loop.turn(resources, outputs);
    } catch (...) {
      exception = std::current_exception();
    }
    lock.lock();
    stepping = false;
    ++turns;
    stepped.notify_all();
    for (Output& output : outputs) mailbox.deliver(std::move(output));
    outputs.clear();
    apply_changes();
    if (exception) std::rethrow_exception(exception);
  }

  StepLoop loop;
  std::vector<Output> outputs;  // the loop's

  const int64_t process = process_id();
  const RequestId first_id;  // those before it were added before a fork
  std::atomic<RequestId> next_id;

  std::mutex mutex;
  std::condition_variable stepped;
  bool stepping = false;
  uint64_t turns = 0;
  std::vector<std::vector<SequencePtr>> added;
  std::vector<SequencePtr> aborted;
  Mailbox mailbox;
  Stats stats;
};

Engine::Engine(Model model, std::shared_ptr<runtime::Allocator> allocator, runtime::Stream stream,
               const EngineOptions& options)
    : model_(std::move(model)),
      allocator_(std::move(allocator)),
      options_(with_defaults(options, model_.width, stream.device())) {
  // To the op, a negative token means one that is pending.
  std::erase_if(model_.eos_tokens, [](int32_t token) { return token < 0; });
  state_ = new State(*this, std::move(stream), 0);
}

Engine::~Engine() {
  if (State* const own = state_; own->process == process_id()) delete own;
}

// A fork may have caught another thread halfway through a change, so the child never touches the parent's state, even
// to free it.
Engine::State& Engine::state() {
  State* current = state_;
  if (current->process == process_id()) return *current;
  const OpsmithDevice device = model_.op->device();
  if (device.type != OPSMITH_DEVICE_CPU) {
    throw Error(
        "this model is on a GPU, and was loaded before the process forked; CUDA does not survive a fork\n"
        "  fix: start the process with the \"spawn\" method, and load the model there");
  }
  auto fresh = std::make_unique<State>(*this, runtime::Stream(device), current->next_id);
  return state_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

std::vector<RequestId> Engine::add(std::vector<Request> requests) {
  State& shared = state();
  const Intake intake{model_, options_, shared.loop.cache().page_limit(), shared.loop.cache().page_bytes()};
  std::mt19937_64 entropy = fresh_entropy();
  const RequestId first = shared.next_id.fetch_add(std::ssize(requests));
  std::vector<RequestId> ids(requests.size());
  std::vector<std::vector<SequencePtr>> sequences(requests.size());
  for (int64_t index = 0; index < std::ssize(requests); ++index) {
    ids[index] = first + index;
    try {
      sequences[index] = intake.sequences_of(std::move(requests[index]), ids[index], entropy());
    } catch (const runtime::CallError& error) {
      if (requests.size() == 1) throw;
      runtime::refuse("prompt " + std::to_string(index) + ": " + error.what());
    }
  }

  const std::lock_guard lock(shared.mutex);
  for (std::vector<SequencePtr>& samples : sequences) {
    shared.mailbox.open(samples);
    shared.added.push_back(std::move(samples));
  }
  shared.apply_changes();
  return ids;
}

std::vector<Output> Engine::next(std::span<const RequestId> ids, const runtime::Resources& resources) {
  State& shared = state();
  if (!ids.empty() && ids.front() < shared.first_id) {
    throw Error("this request was made before the process forked, and goes on only in the parent; make it again");
  }
  std::unique_lock lock(shared.mutex);
  std::vector<Output> outputs = shared.mailbox.take(ids);
  if (!outputs.empty()) return outputs;
  if (shared.mailbox.expects(ids)) {
    shared.advance(lock, resources);
    return shared.mailbox.take(ids);
  }
  if (!std::ranges::is_sorted(ids)) runtime::refuse("the requests' ids must ascend");
  for (const RequestId id : ids) outputs.push_back({.request = id, .finish = Finish::kAborted});
  return outputs;
}

void Engine::abort(RequestId id, std::optional<int32_t> sample) {
  State& shared = *state_;
  if (shared.process != process_id()) return;  // the request is the parent's
  const std::lock_guard lock(shared.mutex);
  shared.mailbox.close(id, sample, shared.aborted);
  shared.apply_changes();
}

Stats Engine::stats() {
  State& shared = state();
  const std::lock_guard lock(shared.mutex);
  return shared.stats;
}

}  // namespace opsmith::engine
