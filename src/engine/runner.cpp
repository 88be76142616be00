#include "engine/runner.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <variant>

#include "base/error.hpp"

namespace opsmith::engine {
namespace {

// A buffer that moves costs a wait for the device, so small ones start with room to spare.
constexpr int64_t kMinBufferBytes = int64_t{128} << 10;

int64_t power_of_two_from(int64_t count) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))); }

}  // namespace

std::vector<Logprob> Picks::logprobs(int64_t row, int64_t count) const {
  const int32_t* tokens = top_tokens_.in<int32_t>(host_) + row * top_tokens_.columns;
  const float* values = top_logprobs_.in<float>(host_) + row * top_logprobs_.columns;
  std::vector<Logprob> list(std::min(1 + count, top_tokens_.columns));
  for (int32_t rank = 0; rank < std::ssize(list); ++rank) list[rank] = {tokens[rank], values[rank], rank};
  list.front().rank = picks_.in<int32_t>(host_)[2 * picks_.columns + row];
  return list;
}

Runner::~Runner() {
  try {
    last_.wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed no longer uses the buffers
  }
}

Picks Runner::launch(const Step& step, const KvCache& cache, const Picks* previous,
                     const runtime::Resources& resources) {
  const OpCaller op(*model_.op, {.stream = stream_.handle(), .isa = resources.isa, .threads = resources.threads});
  const bool first_is_busy = previous != nullptr && previous->host_ == slots_[0].host_picks.memory.get();
  Slot& slot = slots_[first_is_busy ? 1 : 0];

  const StepInputs inputs(step, model_);
  reserve_activations(op, step);
  reserve(slot.host_inputs, inputs.bytes(), true);
  reserve(slot.device_inputs, inputs.bytes(), false);
  Picks picks = place_picks(step.rows, inputs, slot);
  inputs.write(slot.host_inputs.memory.get());

  try {
    std::byte* uploaded = slot.device_inputs.memory.get();
    // On an idle GPU, a second stream would only add latency.
    if (previous != nullptr) {
      copies_.upload(stream_, uploaded, slot.host_inputs.memory.get(), inputs.bytes());
    } else {
      stream_.copy(uploaded, slot.host_inputs.memory.get(), inputs.bytes());
    }
    picks.path_ = forward(op, step, inputs, slot, cache, previous, picks);
    last_ = picks.done_ = copies_.download(stream_, picks.host_, picks.device_, picks.bytes_);
  } catch (...) {
    // The slot will be filled again, so what has been queued must have read it.
    stream_.wait();
    copies_.wait();
    throw;
  }
  return picks;
}

// The old memory goes first, so the two never add up.
void Runner::reserve(Block& block, int64_t bytes, bool on_host) {
  if (bytes <= block.bytes) return;
  if (block.memory) last_.wait();
  block = {};
  const int64_t size = std::max(power_of_two_from(bytes), kMinBufferBytes);
  block = {on_host ? allocator_.allocate_host(size) : allocator_.allocate(size), size};
  // The allocator may hand out memory that work on the stream still uses, and the copies run on others.
  stream_.wait();
}

void Runner::reserve_activations(const OpCaller& op, const Step& step) {
  if (step.tokens <= token_capacity_ && step.rows <= logits_.rows) return;
  const int64_t tokens = std::max(token_capacity_, power_of_two_from(step.tokens));
  const int64_t rows = std::max(logits_.rows, power_of_two_from(step.rows));
  last_.wait();
  activations_.reset();
  token_capacity_ = 0;
  logits_ = {};

  const runtime::Result workspace = op.call("forward_workspace_size", model_.handle.get(), tokens, rows);
  const runtime::Result scratch = op.call("sampling_scratch_size", rows, model_.vocabulary);
  BufferLayout layout(runtime::kBufferAlignment);
  workspace_ = layout.add(Type::kFloat32, std::get<int64_t>(workspace));
  const Region logits = layout.add(Type::kFloat32, rows, model_.vocabulary);
  scratch_ = layout.add(Type::kFloat32, std::get<int64_t>(scratch));
  activations_ = allocator_.allocate(layout.bytes());
  token_capacity_ = tokens;
  logits_ = logits;
}

Picks Runner::place_picks(int64_t rows, const StepInputs& inputs, Slot& slot) {
  Picks picks;
  BufferLayout layout(64);
  picks.picks_ = layout.add(Type::kInt32, 3, rows);
  if (inputs.logprobs) {
    picks.top_tokens_ = layout.add(Type::kInt32, rows, 1 + *inputs.logprobs);
    picks.top_logprobs_ = layout.add(Type::kFloat32, rows, 1 + *inputs.logprobs);
  }
  picks.bytes_ = layout.bytes();
  reserve(slot.device_picks, picks.bytes_, false);
  reserve(slot.host_picks, picks.bytes_, true);
  picks.device_ = slot.device_picks.memory.get();
  picks.host_ = slot.host_picks.memory.get();
  return picks;
}

int64_t Runner::forward(const OpCaller& op, const Step& step, const StepInputs& inputs, const Slot& slot,
                        const KvCache& cache, const Picks* previous, const Picks& picks) const {
  std::byte* uploaded = slot.device_inputs.memory.get();
  const auto input = [&](const Region& region) { return region.tensor_in(uploaded); };
  const auto optional_input = [&](const Region& region) { return region.optional_tensor_in(uploaded); };
  const std::optional<TensorView> previous_tokens =
      previous ? Region{0, Type::kInt32, previous->picks_.columns}.optional_tensor_in(previous->device_) : std::nullopt;

  const runtime::OwnedHandle batch =
      op.make("batch", input(inputs.query_starts), input(inputs.lengths), input(inputs.page_table), step.decodes,
              inputs.max_queries, inputs.max_length);
  const runtime::OwnedHandle tokens = op.make(
      "inputs", input(inputs.tokens), previous_tokens, optional_input(inputs.embeddings), input(inputs.positions),
      optional_input(inputs.frequencies), model_.rope ? model_.rope->amplitude() : 1.0);

  std::optional<runtime::OwnedHandle> sampling;
  if (step.rows > 0) {
    sampling.emplace(op.make("sampling", input(inputs.settings), input(inputs.streams), std::nullopt,
                             optional_input(inputs.mark_starts), optional_input(inputs.marks), previous_tokens, true,
                             scratch_.tensor_in(activations_.get()), picks.picks_.tensor_in(picks.device_),
                             picks.top_tokens_.optional_tensor_in(picks.device_),
                             picks.top_logprobs_.optional_tensor_in(picks.device_)));
  }

  const Region logits{logits_.offset, logits_.type, step.rows, logits_.columns};
  return std::get<int64_t>(op.call("forward", model_.handle.get(), &tokens, &batch, cache.tensor(), input(inputs.rows),
                                   logits.tensor_in(activations_.get()),
                                   sampling ? OpCaller::Handles{&*sampling} : OpCaller::Handles{},
                                   workspace_.tensor_in(activations_.get())));
}

}  // namespace opsmith::engine
