#include "engine/runner.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <variant>

#include "base/error.hpp"
#include "runtime/named_call.hpp"

namespace opsmith::engine {
namespace {

// A buffer that moves costs a wait for the device and new CUDA graphs, so small ones start with room to spare.
constexpr int64_t kMinBufferBytes = int64_t{128} << 10;

int64_t power_of_two_from(int64_t count) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))); }

OpsmithValue op_value(const OpsmithValue& value) { return value; }
OpsmithValue op_value(const TensorArgument& tensor) { return tensor.value(); }
OpsmithValue op_value(bool flag) { return {OPSMITH_BOOL, 0, {.integer = flag ? 1 : 0}}; }
OpsmithValue op_value(int64_t number) { return {OPSMITH_INT, 0, {.integer = number}}; }
OpsmithValue op_value(double number) { return {OPSMITH_FLOAT, 0, {.real = number}}; }

}  // namespace

std::vector<Logprob> Picks::logprobs(int64_t row, int64_t count) const {
  const int32_t* tokens = top_tokens_.in<int32_t>(host_) + row * top_tokens_.columns;
  const float* values = top_logprobs_.in<float>(host_) + row * top_logprobs_.columns;
  std::vector<Logprob> list(std::min(1 + count, top_tokens_.columns));
  for (int32_t rank = 0; rank < std::ssize(list); ++rank) list[rank] = {tokens[rank], values[rank], rank};
  list.front().rank = picks_.in<int32_t>(host_)[2 * picks_.columns + row];
  return list;
}

Runner::Runner(const Model& model, runtime::Allocator& allocator, runtime::Stream& stream, const EngineOptions& options)
    : model_(model),
      allocator_(allocator),
      stream_(stream),
      options_(options),
      batch_(runtime::function_named(*model.op, "batch")),
      inputs_(runtime::function_named(*model.op, "inputs")),
      sampling_(runtime::function_named(*model.op, "sampling")),
      forward_(runtime::function_named(*model.op, "forward")),
      workspace_size_(runtime::function_named(*model.op, "forward_workspace_size")),
      scratch_size_(runtime::function_named(*model.op, "sampling_scratch_size")) {}

Runner::~Runner() {
  try {
    last_.wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed no longer uses the buffers
  }
}

template <class... Arguments>
runtime::Result Runner::call(const runtime::Function& function, const runtime::Resources& resources,
                             const Arguments&... arguments) const {
  return model_.op->call(function, resources, std::array{op_value(arguments)...});
}

Picks Runner::launch(const Step& step, const KvCache& cache, const Picks* previous, const float* noise,
                     runtime::Resources resources) {
  resources.stream = stream_.handle();
  resources.waits = false;
  const bool first_is_busy = previous != nullptr && previous->host_ == slots_[0].host_picks.memory.get();
  Slot& slot = slots_[first_is_busy ? 1 : 0];

  const StepInputs inputs(step, model_, noise != nullptr);
  reserve_activations(step, resources);
  reserve(slot.host_inputs, inputs.bytes(), true);
  reserve(device_inputs_, inputs.bytes(), false);
  Picks picks = place_picks(step.rows, inputs, slot);
  inputs.write(slot.host_inputs.memory.get());

  try {
    stream_.copy(device_inputs_.memory.get(), slot.host_inputs.memory.get(), inputs.bytes());
    picks.path_ = forward(step, inputs, cache, previous, noise, picks, resources);
    if (step.rows > 0) stream_.copy(picks.host_, picks.device_, picks.bytes_);
    last_ = picks.done_ = stream_.record();
  } catch (...) {
    // The slot will be filled again, so what has been queued must have read it.
    stream_.wait();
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
}

void Runner::reserve_activations(const Step& step, const runtime::Resources& resources) {
  if (step.tokens <= token_capacity_ && step.rows <= logits_.rows) return;
  const int64_t tokens = std::max(token_capacity_, power_of_two_from(step.tokens));
  const int64_t rows = std::max(logits_.rows, power_of_two_from(step.rows));
  last_.wait();
  activations_ = {};
  token_capacity_ = 0;
  logits_ = {};

  const auto size = [&](const auto& function, const auto&... arguments) {
    return std::get<int64_t>(call(function, resources, arguments...));
  };
  BufferLayout layout(runtime::kBufferAlignment);
  workspace_ = layout.add(Type::kFloat32, size(workspace_size_, model_.handle->argument_for(*model_.op), tokens, rows));
  const Region logits = layout.add(options_.logits_type, rows, model_.vocabulary);
  scratch_ =
      layout.add(Type::kFloat32, size(scratch_size_, rows, model_.vocabulary, options_.logits_type == Type::kFloat32));
  activations_ = {allocator_.allocate(layout.bytes()), layout.bytes()};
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

int64_t Runner::forward(const Step& step, const StepInputs& inputs, const KvCache& cache, const Picks* previous,
                        const float* noise, const Picks& picks, const runtime::Resources& resources) const {
  const OpsmithDevice device = stream_.device();
  const std::byte* activations = activations_.memory.get();
  const auto input = [&](const Region& region) { return tensor(device_inputs_.memory.get(), region); };
  const auto optional_input = [&](const Region& region) {
    return optional_tensor(device_inputs_.memory.get(), region);
  };
  const auto handle = [&](const runtime::Result& result) {
    return std::get<runtime::OwnedHandle>(result).argument_for(*model_.op);
  };

  const TensorArgument previous_tokens =
      previous ? optional_tensor(previous->device_, {0, Type::kInt32, previous->picks_.columns}) : TensorArgument();
  const runtime::Result batch = call(batch_, resources, input(inputs.query_starts), input(inputs.lengths),
                                     input(inputs.page_table), step.decodes, inputs.max_queries, inputs.max_length);
  const runtime::Result tokens =
      call(inputs_, resources, input(inputs.tokens), previous_tokens, optional_input(inputs.embeddings),
           input(inputs.positions), optional_input(inputs.frequencies), model_.rope ? model_.rope->amplitude() : 1.0);

  const auto make_sampling = [&] {
    const TensorArgument draws =
        noise ? TensorArgument(device, noise, Type::kFloat32, {options_.noise_rows, model_.vocabulary})
              : TensorArgument();
    return call(sampling_, resources, input(inputs.settings), input(inputs.streams), draws,
                optional_input(inputs.mark_starts), optional_input(inputs.marks), previous_tokens, options_.stable_sort,
                tensor(activations, scratch_), tensor(picks.device_, picks.picks_),
                optional_tensor(picks.device_, picks.top_tokens_), optional_tensor(picks.device_, picks.top_logprobs_));
  };
  const runtime::Result sampling = step.rows > 0 ? make_sampling() : runtime::Result();
  const OpsmithValue item = step.rows > 0 ? handle(sampling) : OpsmithValue{};
  const OpsmithValue none_or_one{OPSMITH_LIST, step.rows > 0 ? 1 : 0, {.items = &item}};

  return std::get<int64_t>(call(forward_, resources, model_.handle->argument_for(*model_.op), handle(tokens),
                                handle(batch), cache.tensor(), input(inputs.rows),
                                tensor(activations, {logits_.offset, logits_.type, step.rows, logits_.columns}),
                                none_or_one, tensor(activations, workspace_)));
}

TensorArgument Runner::tensor(const std::byte* buffer, const Region& region) const {
  if (region.columns == 0) return {stream_.device(), buffer + region.offset, region.type, {region.rows}};
  return {stream_.device(), buffer + region.offset, region.type, {region.rows, region.columns}};
}

TensorArgument Runner::optional_tensor(const std::byte* buffer, const Region& region) const {
  return region.rows > 0 ? tensor(buffer, region) : TensorArgument();
}

}  // namespace opsmith::engine
