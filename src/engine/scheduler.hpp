// Chooses each step's tokens: first come, first served, within a token budget.
//
// Running sequences go first, each decoding one token, and prompts get the rest of the budget in chunks. When pages run
// out, the youngest sequence is preempted: it gives up its pages, and is recomputed later from its tokens. The oldest
// is never preempted and nothing overtakes the first that waits, so none starves.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "engine/page_pool.hpp"
#include "engine/page_tables.hpp"
#include "engine/sequence.hpp"

namespace opsmith::engine {

// The positions [start, start + count) of a sequence.
struct Chunk {
  SequencePtr sequence;
  int64_t start = 0;
  int64_t count = 0;
  bool samples = false;  // it reaches the sequence's end, and so has a row of logits
};

struct Step {
  std::vector<Chunk> chunks{};
  int64_t decodes = 0;  // the chunks of one token, which come first
  int64_t tokens = 0;
  int64_t rows = 0;
  std::vector<SequencePtr> out_of_pages{};  // no preemption can help these, so the caller must end them
};

class Scheduler {
 public:
  struct Options {
    int64_t max_sequences = 1;
    int64_t window = 0;
    int64_t restart_length = 0;  // a sequence that grows to it is recomputed, as a prompt of that length
  };

  Scheduler(PagePool& pool, const Options& options) : pool_(pool), tables_(pool, options.window), options_(options) {}

  // The samples of one request.
  void add(std::span<const SequencePtr> samples);

  // Gives the step its pages. It need not be launched. Of the steps before it, only the last may have pending tokens.
  Step schedule(int64_t token_budget);

  // The step just scheduled has been queued on the device.
  void launched(const Step& step);

  // The first pending token of a sequence that has not ended.
  void accept(Sequence& sequence, int32_t token);

  // Drops its pending tokens, withdraws its pages from the prefix cache, and queues it to be recomputed on its own.
  void restart_unshared(const SequencePtr& sequence);

  // Frees its pages, at any stage. Harmless if it has ended.
  void end(Sequence& sequence);

  int64_t running() const { return std::ssize(running_); }
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t preemptions() const { return preemptions_; }
  int64_t prefix_hit_tokens() const { return prefix_hit_tokens_; }

 private:
  // Each returns or takes what is left of the budget.
  int64_t schedule_running(Step& step, int64_t budget);
  void admit(Step& step, int64_t budget);

  int64_t make_room(Step& step, size_t index, int64_t count);
  void requeue_youngest();
  void enqueue(const SequencePtr& sequence);
  void release_held(Sequence& sequence);

  PagePool& pool_;
  PageTables tables_;
  Options options_;
  std::vector<SequencePtr> running_;  // in the order of admission
  std::map<std::pair<RequestId, int32_t>, SequencePtr> waiting_;
  int64_t preemptions_ = 0;
  int64_t prefix_hit_tokens_ = 0;
};

}  // namespace opsmith::engine
