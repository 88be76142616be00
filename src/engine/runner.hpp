// Runs steps on the device. Each is one upload, one call of the op's `forward`, which samples too, and one download.
//
// Two may be queued at once, in alternate slots. The later reads the earlier's tokens where they lie, on the device:
//
//   host     launch 1 | launch 2 | wait for 1 ... | launch 3 | wait for 2 ...
//   device            | step 1 .................. | step 2 ..................
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "engine/copy_streams.hpp"
#include "engine/kv_cache.hpp"
#include "engine/model.hpp"
#include "engine/op_call.hpp"
#include "engine/scheduler.hpp"
#include "engine/step_inputs.hpp"
#include "runtime/memory.hpp"
#include "runtime/op_library.hpp"
#include "runtime/stream.hpp"

namespace opsmith::engine {

// What a step sampled. It can be read after `wait`, until the next step but one is launched.
class Picks {
 public:
  void wait() const { done_.wait(); }

  int64_t path() const { return path_; }
  int32_t token(int64_t row) const { return picks_.in<int32_t>(host_)[row]; }
  // False if the scores held NaN or infinity, or allowed no token.
  bool is_valid(int64_t row) const { return picks_.in<int32_t>(host_)[picks_.columns + row] == 0; }
  // The pick, then the `count` best.
  std::vector<Logprob> logprobs(int64_t row, int64_t count) const;

 private:
  friend class Runner;

  Region picks_, top_tokens_, top_logprobs_;
  int64_t bytes_ = 0;
  std::byte* device_ = nullptr;
  std::byte* host_ = nullptr;
  int64_t path_ = 0;
  runtime::Event done_;
};

class Runner {
 public:
  Runner(const Model& model, runtime::Allocator& allocator, runtime::Stream& stream)
      : model_(model), allocator_(allocator), stream_(stream), copies_(stream.device()) {}
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // Queues the step. `previous` is the one step that has not been waited for, if there is one. If this throws,
  // `previous` is unharmed, and only the cache's slots for this step's tokens may have been written.
  Picks launch(const Step& step, const KvCache& cache, const Picks* previous, const runtime::Resources& resources);

 private:
  struct Block {
    runtime::Buffer memory;
    int64_t bytes = 0;
  };
  struct Slot {
    Block host_inputs, device_inputs, host_picks, device_picks;
  };

  void reserve(Block& block, int64_t bytes, bool on_host);
  void reserve_activations(const OpCaller& op, const Step& step);
  Picks place_picks(int64_t rows, const StepInputs& inputs, Slot& slot);
  int64_t forward(const OpCaller& op, const Step& step, const StepInputs& inputs, const Slot& slot,
                  const KvCache& cache, const Picks* previous, const Picks& picks) const;

  const Model& model_;
  runtime::Allocator& allocator_;
  runtime::Stream& stream_;
  CopyStreams copies_;

  std::array<Slot, 2> slots_;
  runtime::Buffer activations_;  // which holds the next three. CUDA graphs are found by the workspace's address
  Region workspace_, logits_, scratch_;
  int64_t token_capacity_ = 0;
  runtime::Event last_;
};

}  // namespace opsmith::engine
