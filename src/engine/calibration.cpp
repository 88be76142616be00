#include "engine/calibration.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>
#include <span>

#include "engine/describer.hpp"
#include "engine/expert_inputs.hpp"
#include "engine/hessian.hpp"
#include "model/cast.hpp"
#include "model/messages.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

// A block's matrices: their codes in the model, and their floats, which are read again.
class WideBlock {
 public:
  WideBlock(const std::vector<Weight>& weights, const model::BlockParts& block) {
    std::set<const model::StoredTensor*> sources = {block.output.weight};
    for (const model::Part& part : block.qkv) sources.insert(part.weight);
    std::vector<model::MlpParts> mlps = block.experts;
    mlps.push_back(block.mlp);
    for (const model::MlpParts& mlp : mlps) {
      for (const model::Part& part : mlp.up) sources.insert(part.weight);
      sources.insert(mlp.down.weight);
    }
    for (const Weight& weight : weights) {
      if (!sources.contains(weight.source)) continue;
      places_[weight.source] = {&weight, floats.size()};
      floats.emplace_back(weight).quantization.reset();
    }
  }

  void encode(const std::vector<model::Part>& parts, const Hessian& hessian) const {
    for (const model::Part& part : parts) {
      const auto [coded, index] = places_.at(part.weight);
      hessian.encode(floats[index], *coded);
    }
  }

  std::vector<Weight> floats;

 private:
  std::map<const model::StoredTensor*, std::pair<const Weight*, size_t>> places_;
};

class Calibrator {
 public:
  Calibrator(const Calibration& job, const Samples& samples, const OpProvider& provide, runtime::Allocator& allocator,
             const runtime::Resources& resources)
      : job_(job),
        config_(job.checkpoint.config),
        samples_(samples),
        provide_(provide),
        allocator_(allocator),
        resources_(resources),
        stream_(job.model.op->device(), resources.stream),
        quantizer_library_(provide("quantizer")),
        inference_(*job.model.op, resources),
        quantizer_(*quantizer_library_, resources) {
    int64_t tokens = 0;
    for (const std::vector<int32_t>& sample : samples) {
      tokens += std::ssize(sample);
      longest_ = std::max(longest_, std::ssize(sample));
    }
    residual_ = floats(tokens * config_.width);
    cache_ = floats(2 * config_.key_heads * longest_ * config_.head_size);
    std::vector<int64_t> positions(longest_);
    std::iota(positions.begin(), positions.end(), 0);
    positions_ = upload(positions);
  }

  void run(const StageProgress& progress) {
    embed();
    const int64_t total = std::ssize(samples_) * std::ssize(config_.layers);
    int64_t done = 0;
    for (size_t layer = 0; layer < config_.layers.size(); ++layer) {
      calibrate_block(layer, [&] {
        if (progress) progress("Calibrating", ++done, total);
      });
    }
  }

 private:
  // Freeing it waits for the work that uses it.
  std::byte* floats(int64_t count) { return buffers_.emplace_back(allocator_.allocate(count * sizeof(float))).get(); }

  template <class Element>
  std::byte* upload(const std::vector<Element>& values) {
    std::byte* memory = floats(values.size() * sizeof(Element) / sizeof(float));
    stream_.copy(memory, values.data(), values.size() * sizeof(Element));
    return memory;
  }

  void add_row(const model::StoredTensor& table, int64_t row, std::span<float> to) const {
    const Type type = *table.float_type();
    std::vector<std::byte> stored(to.size() * size_of(type));
    std::vector<float> values(to.size());
    table.file->read(table.offset + row * stored.size(), stored.size(), stored.data());
    if (!model::cast(stored.data(), type, reinterpret_cast<std::byte*>(values.data()), Type::kFloat32, config_.width)) {
      runtime::refuse(model::shown(table.name) + " holds NaN or infinity");
    }
    std::ranges::transform(values, to, to.begin(), std::plus());
  }

  void embed() const {
    std::byte* to = residual_;
    for (const std::vector<int32_t>& sample : samples_) {
      std::vector<float> rows(sample.size() * config_.width);
      for (int64_t position = 0; position < std::ssize(sample); ++position) {
        const std::span<float> row = std::span(rows).subspan(position * config_.width, config_.width);
        add_row(*job_.checkpoint.token_table.weight, sample[position], row);
        for (float& value : row)
          value *= static_cast<float>(config_.multipliers.table * config_.multipliers.embeddings);
        if (const model::StoredTensor* table = job_.checkpoint.position_table.weight) add_row(*table, position, row);
      }
      stream_.copy(to, rows.data(), rows.size() * sizeof(float));
      to += rows.size() * sizeof(float);
    }
  }

  void calibrate_block(size_t layer, const std::function<void()>& on_sample) {
    const model::BlockParts& parts = job_.checkpoint.blocks[layer];
    WideBlock wide(job_.weights, parts);
    const runtime::Buffer memory = load_weights(wide.floats, stream_.device(), provide_, allocator_, resources_, {});
    std::vector<Weight> all = job_.weights;
    all.insert(all.end(), wide.floats.begin(), wide.floats.end());
    std::deque<runtime::OwnedHandle> handles;
    Describer describer(inference_, job_.checkpoint, all, handles);

    // Of the inputs of qkv, output, up and down. The op wants a place for the last even if there is no such matrix.
    std::deque<Hessian> hessians;
    for (const int64_t width : {config_.width, config_.heads * config_.head_size, config_.width,
                                std::max<int64_t>(config_.layers[layer].mlp_width, 1)}) {
      hessians.emplace_back(quantizer_, allocator_, width, longest_);
    }
    const bool has_mlp = !parts.mlp.up.empty();
    std::optional<ExpertInputs> routed;
    if (!parts.experts.empty()) routed.emplace(inference_, config_, allocator_, stream_, longest_);
    const Describer::Handle router = routed ? describer.matrix(parts.router) : nullptr;
    trace(layer, describer.block(layer), hessians, [&](int64_t tokens) {
      for (size_t input = 0; input < (has_mlp ? 4U : 2U); ++input) hessians[input].accumulate(tokens);
      if (routed) routed->add(hessians[2].inputs(tokens), router);
      on_sample();
    });

    wide.encode(parts.qkv, hessians[0]);
    wide.encode({parts.output}, hessians[1]);
    wide.encode(parts.mlp.up, hessians[2]);
    if (has_mlp) wide.encode({parts.mlp.down}, hessians[3]);
    if (routed) calibrate_experts(parts.experts, *routed, wide, describer, hessians[2]);
    stream_.wait();
  }

  // An expert that no sample reaches keeps the nearest codes, with which it was loaded.
  void calibrate_experts(std::span<const model::MlpParts> experts, ExpertInputs& routed, const WideBlock& wide,
                         Describer& describer, Hessian& of_up) const {
    Hessian of_down(quantizer_, allocator_, config_.experts.width, longest_);
    for (size_t index = 0; index < experts.size(); ++index) {
      of_up.clear();
      of_down.clear();
      routed.accumulate(index, describer.up_of(experts.subspan(index, 1)), of_up, of_down);
      wide.encode(experts[index].up, of_up);
      wide.encode({experts[index].down}, of_down);
    }
    stream_.wait();
  }

  // Takes each sample through the block, which leaves its matrices' inputs in the Hessians' places.
  void trace(size_t layer, Describer::Handle block, const std::deque<Hessian>& hessians,
             const std::function<void(int64_t tokens)>& after_sample) {
    const std::optional<model::Rope>& rope =
        config_.local_rope && config_.layers[layer].window != 0 ? config_.local_rope : config_.rope;
    std::optional<TensorView> frequencies;
    if (rope) frequencies = OpCaller::view(upload(rope->frequencies(1)), Type::kFloat32, {rope->pairs()});
    const int64_t size = std::get<int64_t>(inference_.call("workspace_size", block, longest_));
    const runtime::Buffer workspace = allocator_.allocate(size * sizeof(float));
    std::byte* x = residual_;
    for (const std::vector<int32_t>& sample : samples_) {
      const int64_t length = std::ssize(sample);
      std::vector<TensorView> inputs(hessians.size());
      for (size_t input = 0; input < inputs.size(); ++input) inputs[input] = hessians[input].inputs(length);
      inference_.call("trace_block", block, OpCaller::view(x, Type::kFloat32, {1, length, config_.width}),
                      OpCaller::view(positions_, Type::kInt64, {1, length}), frequencies,
                      rope ? rope->amplitude() : 1.0,
                      OpCaller::view(cache_, job_.model.type, {1, 2, 1, config_.key_heads, length, config_.head_size}),
                      OpCaller::view(workspace.get(), Type::kFloat32, {size}), inputs);
      x += length * config_.width * sizeof(float);
      after_sample(length);
    }
  }

  const Calibration& job_;
  const model::Config& config_;
  const Samples& samples_;
  const OpProvider& provide_;
  runtime::Allocator& allocator_;
  const runtime::Resources& resources_;
  runtime::Stream stream_;
  std::shared_ptr<const runtime::OpLibrary> quantizer_library_;
  OpCaller inference_;
  OpCaller quantizer_;
  int64_t longest_ = 0;

  std::vector<runtime::Buffer> buffers_;  // which hold the rest
  std::byte* residual_ = nullptr;         // every sample's, as it enters the next block
  std::byte* cache_ = nullptr;
  std::byte* positions_ = nullptr;
};

}  // namespace

Samples in_pieces(const Samples& samples, const model::Config& config) {
  const int64_t length = std::min(kMaxSampleLength, config.max_length);
  Samples pieces;
  int64_t tokens = 0;
  for (const std::vector<int32_t>& sample : samples) {
    for (const int32_t token : sample) {
      if (token >= 0 && token < config.vocabulary) continue;
      runtime::refuse("calibration holds the token " + std::to_string(token) + ", but the model's are from 0 to " +
                      std::to_string(config.vocabulary - 1));
    }
    for (int64_t first = 0; first < std::ssize(sample); first += length) {
      pieces.emplace_back(sample.begin() + first, sample.begin() + std::min(first + length, std::ssize(sample)));
    }
    tokens += std::ssize(sample);
  }
  if (tokens == 0 || tokens > kMaxCalibrationTokens) {
    runtime::refuse("calibration must hold from 1 to " + std::to_string(kMaxCalibrationTokens) + " tokens, but holds " +
                    std::to_string(tokens));
  }
  return pieces;
}

void calibrate(const Calibration& job, const Samples& samples, const OpProvider& provide, runtime::Allocator& allocator,
               const runtime::Resources& resources, const StageProgress& progress) {
  Calibrator(job, samples, provide, allocator, resources).run(progress);
}

}  // namespace opsmith::engine
