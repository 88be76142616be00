#include "engine/calibration.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "engine/op_call.hpp"
#include "model/cast.hpp"
#include "model/messages.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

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
        quantizer_(*quantizer_library_, resources),
        widths_{config_.width, config_.heads * config_.head_size, config_.width, config_.mlp_width} {
    int64_t tokens = 0;
    for (const std::vector<int32_t>& sample : samples) {
      tokens += std::ssize(sample);
      longest_ = std::max(longest_, std::ssize(sample));
    }
    residual_ = floats(tokens * config_.width);
    cache_ = floats(2 * config_.key_heads * longest_ * config_.head_size);
    for (size_t input = 0; input < kInputs; ++input) {
      inputs_[input] = floats(longest_ * widths_[input]);
      const int64_t size = std::get<int64_t>(quantizer_.call("hessian_size", input_of(input, 1)));
      hessian_memory_[input] = OpCaller::view(floats(size), Type::kFloat32, {size});
    }
    std::vector<int64_t> positions(longest_);
    std::iota(positions.begin(), positions.end(), 0);
    positions_ = upload(positions);
    if (config_.rope) {
      frequencies_ = OpCaller::view(upload(config_.rope->frequencies(1)), Type::kFloat32, {config_.head_size / 2});
    }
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
  static constexpr size_t kInputs = 4;  // of qkv, output, up and down

  // Freeing it waits for the work that uses it.
  std::byte* floats(int64_t count) { return buffers_.emplace_back(allocator_.allocate(count * sizeof(float))).get(); }

  template <class Element>
  std::byte* upload(const std::vector<Element>& values) {
    std::byte* memory = floats(values.size() * sizeof(Element) / sizeof(float));
    stream_.copy(memory, values.data(), values.size() * sizeof(Element));
    return memory;
  }

  TensorView input_of(size_t input, int64_t tokens) const {
    return OpCaller::view(inputs_[input], Type::kFloat32, {tokens, widths_[input]});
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
        if (const model::StoredTensor* table = job_.checkpoint.position_table.weight) add_row(*table, position, row);
      }
      stream_.copy(to, rows.data(), rows.size() * sizeof(float));
      to += rows.size() * sizeof(float);
    }
  }

  void calibrate_block(size_t layer, const std::function<void()>& on_sample) const {
    const model::BlockParts& parts = job_.checkpoint.blocks[layer];
    const std::array<std::vector<model::Part>, kInputs> matrices = {parts.qkv, {parts.output}, parts.up, {parts.down}};
    std::vector<const Weight*> coded;
    std::vector<Weight> wide;
    for (const std::vector<model::Part>& sharing : matrices) {
      for (const model::Part& part : sharing) {
        coded.push_back(&*std::ranges::find(job_.weights, part.weight, &Weight::source));
        wide.emplace_back(*coded.back()).quantization.reset();
      }
    }
    const runtime::Buffer memory = load_weights(wide, stream_.device(), provide_, allocator_, resources_, {});
    std::vector<Weight> all = job_.weights;
    all.insert(all.end(), wide.begin(), wide.end());
    std::deque<runtime::OwnedHandle> handles;
    const std::vector<runtime::OwnedHandle> hessians = observe(job_.describe_block(layer, all, handles), on_sample);

    for (size_t input = 0, index = 0; input < kInputs; ++input) {
      for (const size_t end = index + matrices[input].size(); index < end; ++index) {
        const Weight& weight = *coded[index];
        quantizer_.call("encode_calibrated", weight.quantization->format,
                        OpCaller::view(wide[index].data, weight.type, {weight.rows(), weight.columns()}),
                        weight.quantization->group_size,
                        OpCaller::view(weight.data, Type::kUint8, {weight.rows(), weight.row_bytes()}),
                        OpCaller::view(weight.scales, Type::kFloat32, {weight.rows(), weight.groups()}),
                        &hessians[input]);
      }
    }
    stream_.wait();
  }

  // Takes the samples through the block, and returns the Hessians of its inputs.
  std::vector<runtime::OwnedHandle> observe(const runtime::OwnedHandle* block,
                                            const std::function<void()>& on_sample) const {
    const int64_t size = std::get<int64_t>(inference_.call("workspace_size", block, longest_));
    const runtime::Buffer workspace = allocator_.allocate(size * sizeof(float));
    std::vector<runtime::OwnedHandle> hessians;
    hessians.reserve(kInputs);
    for (size_t input = 0; input < kInputs; ++input) {
      hessians.push_back(quantizer_.make("hessian", hessian_memory_[input], widths_[input]));
    }
    std::byte* x = residual_;
    for (const std::vector<int32_t>& sample : samples_) {
      const int64_t length = std::ssize(sample);
      std::vector<TensorView> inputs(kInputs);
      for (size_t input = 0; input < kInputs; ++input) inputs[input] = input_of(input, length);
      inference_.call("trace_block", block, OpCaller::view(x, Type::kFloat32, {1, length, config_.width}),
                      OpCaller::view(positions_, Type::kInt64, {1, length}), frequencies_,
                      config_.rope ? config_.rope->amplitude() : 1.0,
                      OpCaller::view(cache_, job_.model.type, {1, 2, 1, config_.key_heads, length, config_.head_size}),
                      OpCaller::view(workspace.get(), Type::kFloat32, {size}), inputs);
      for (size_t input = 0; input < kInputs; ++input) {
        quantizer_.call("accumulate", &hessians[input], inputs[input]);
      }
      x += length * config_.width * sizeof(float);
      on_sample();
    }
    return hessians;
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
  std::array<int64_t, kInputs> widths_;
  int64_t longest_ = 0;

  std::vector<runtime::Buffer> buffers_;  // which hold the rest
  std::byte* residual_ = nullptr;         // every sample's, as it enters the next block
  std::byte* cache_ = nullptr;
  std::byte* positions_ = nullptr;
  std::optional<TensorView> frequencies_;
  std::array<std::byte*, kInputs> inputs_{};
  std::array<TensorView, kInputs> hessian_memory_;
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
