#include "engine/loader.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <span>

#include "base/text.hpp"
#include "engine/calibration.hpp"
#include "engine/describer.hpp"
#include "engine/repack.hpp"
#include "engine/weights.hpp"
#include "model/cast.hpp"
#include "model/checkpoint.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

// By the names that `weights` takes.
constexpr auto kQuantizations =
    std::to_array<std::pair<std::string_view, Quantization>>({{"int8", {"int8", 8}},
                                                              {"int4", {"int4_zero_point", 4, 64}},
                                                              {"fp8_e4m3", {"fp8_e4m3", 8}},
                                                              {"fp6_e3m2", {"fp6_e3m2", 6}}});
// The head's errors reach the logits undamped, so it is int8 beside any quantization.
constexpr std::optional<Quantization> kHeadQuantization = kQuantizations[0].second;

// What `dtype` and `weights` come to.
struct Storage {
  Type dtype = Type::kFloat32;
  Type matrices = Type::kFloat32;  // unless they are quantized
  std::optional<Quantization> quantization{};
};

// A float32 checkpoint stays float32 on every device: nothing is rounded unless it is asked for.
Storage storage_for(const LoadOptions& options, const model::Checkpoint& checkpoint) {
  if (options.dtype && !model::float_type_named(name_of(*options.dtype))) {
    runtime::refuse(std::string("dtype must be float32, float16 or bfloat16, but is ") + name_of(*options.dtype));
  }
  const Type dtype = options.dtype.value_or(checkpoint.dtype());
  if (options.weights.empty()) return {dtype, dtype};
  if (checkpoint.is_quantized()) {
    runtime::refuse(
        "weights is \"" + printable(options.weights) +
        "\", but the checkpoint is quantized already\n  fix: leave weights out, or load the original model");
  }
  for (const auto& [name, quantization] : kQuantizations) {
    if (options.weights == name) return {dtype, dtype, quantization};
  }

  const std::optional<Type> narrow = model::float_type_named(options.weights);
  if (!narrow || narrow == Type::kFloat32) {
    runtime::refuse("weights must be float16, bfloat16, int8, int4, fp8_e4m3 or fp6_e3m2, but is \"" +
                    printable(options.weights) + "\"");
  }
  if (dtype == Type::kFloat32) return {dtype, *narrow};
  if (options.dtype && dtype != narrow) {
    runtime::refuse("weights=\"" + options.weights + "\" does not suit dtype " + name_of(dtype) +
                    "\n  fix: leave dtype out, or make it float32");
  }
  return {*narrow, *narrow};
}

int64_t max_length_for(const LoadOptions& options, const model::Config& config) {
  const int64_t length = options.max_model_len.value_or(config.max_length);
  if (length < 1 || length > config.max_length) {
    runtime::refuse("max_model_len must be from 1 to the model's limit, " + std::to_string(config.max_length) +
                    ", but is " + std::to_string(length));
  }
  return length;
}

// Lists what is to be loaded, and in which form.
class WeightList {
 public:
  WeightList(const model::Checkpoint& checkpoint, const Storage& storage, const runtime::Threads& threads)
      : checkpoint_(checkpoint), storage_(storage), threads_(threads) {}

  // The head comes last, when the staging of a whole transposed matrix has been freed.
  std::vector<Weight> make() && {
    for (const model::BlockParts& block : checkpoint_.blocks) {
      add_matrices(block.qkv);
      add_matrices({block.output});
      if (!block.mlp.up.empty()) add_mlp(block.mlp);
      if (!block.experts.empty()) add_experts(block);
      for (const model::Part& part : block.post_norms) add_plain(part);
      for (const model::Part& part : block.head_norms) add_plain(part);
      for (const model::Part& part : {block.attention_norm, block.mlp_norm}) add_plain(part);
    }
    for (const model::Part& part : {checkpoint_.final_norm, checkpoint_.position_table}) add_plain(part);
    if (checkpoint_.token_table.weight != checkpoint_.head.weight) add_plain(checkpoint_.token_table);
    add_matrix(checkpoint_.head, false, storage_.quantization ? kHeadQuantization : std::nullopt);
    return std::move(weights_);
  }

 private:
  using Order = std::span<const int32_t>;

  Weight& add(const model::StoredTensor* source, Type type) {
    Weight& weight = weights_.emplace_back();
    weight.source = source;
    weight.type = type;
    return weight;
  }

  void add_vector(const model::StoredTensor* tensor) {
    if (tensor != nullptr) add(tensor, storage_.dtype);
  }

  // A norm or a table.
  void add_plain(const model::Part& part) {
    if (part.packed) return add_packed(part, {}, nullptr);
    add_vector(part.weight);
    add_vector(part.bias);
  }

  void add_matrix(const model::Part& part, bool is_transposed, std::optional<Quantization> quantization,
                  Order rows = {}) {
    if (part.packed) return add_packed(part, rows, add_input_order(*part.packed));
    Weight& weight = add(part.weight, quantization ? *part.weight->float_type() : storage_.matrices);
    weight.is_transposed = is_transposed;
    weight.quantization = quantization;
    add_vector(part.bias);
  }

  void add_matrices(const std::vector<model::Part>& parts, Order rows = {}) {
    for (const model::Part& part : parts)
      add_matrix(part, checkpoint_.config.family->transposed, storage_.quantization, rows);
  }

  // The inputs of `down` need no gather if the matrices before it make them in its order.
  void add_mlp(const model::MlpParts& mlp) {
    const auto can_be_sorted = [](const model::Part& part) { return part.packed && part.bias == nullptr; };
    if (mlp.down.packed && !checkpoint_.config.family->fuses_gate && std::ranges::all_of(mlp.up, can_be_sorted)) {
      add_matrices(mlp.up, mlp.down.packed->input_order);
      add_packed(mlp.down, {}, nullptr);
    } else {
      add_matrices(mlp.up);
      add_matrices({mlp.down});
    }
  }

  void add_experts(const model::BlockParts& block) {
    // A small error in these would change which experts a token gets, and they are tiny.
    for (const model::Part& part : {block.router, block.shared_gate}) {
      part.packed ? add_matrices({part}) : add_vector(part.weight);
    }
    const auto add_stack = [&](auto part_of) {
      for (const model::MlpParts& expert : block.experts) {
        add_matrices({part_of(expert)});
        weights_.back().is_stacked = &expert != &block.experts.front();
      }
    };
    for (size_t index = 0; index < block.experts[0].up.size(); ++index) {
      add_stack([index](const model::MlpParts& expert) { return expert.up[index]; });
    }
    add_stack([](const model::MlpParts& expert) { return expert.down; });
  }

  void add_packed(const model::Part& part, Order rows, const model::StoredTensor* input_order) {
    const model::PackedMatrix& matrix = *part.packed;
    const auto read = [&matrix, rows, threads = threads_](std::byte* codes, std::byte* scales) {
      repack(matrix, rows, threads, codes, scales);
    };
    Weight& weight = add(part.weight, storage_.dtype);
    weight.quantization = {matrix.format(), matrix.scheme.bits, matrix.group_size()};
    weight.given = {matrix.rows, matrix.columns, read};
    weight.input_order = input_order;
    add_vector(part.bias);
  }

  // Neighbours with equal orders share one, so that the op gathers their inputs once.
  const model::StoredTensor* add_input_order(const model::PackedMatrix& matrix) {
    if (matrix.input_order.empty()) return nullptr;
    if (last_reordered_ == nullptr || last_reordered_->input_order != matrix.input_order) {
      const auto read = [bytes = std::as_bytes(Order(matrix.input_order))](std::byte* to, std::byte* /*scales*/) {
        std::ranges::copy(bytes, to);
      };
      add(matrix.group_indices, Type::kInt32).given = {1, matrix.columns, read};
      last_reordered_ = &matrix;
    }
    return last_reordered_->group_indices;
  }

  const model::Checkpoint& checkpoint_;
  const Storage& storage_;
  runtime::Threads threads_;
  std::vector<Weight> weights_;
  const model::PackedMatrix* last_reordered_ = nullptr;
};

// The handles go before the memory that they point into.
struct LoadedParts {
  runtime::Buffer memory;
  runtime::Buffer local_frequencies;
  std::deque<runtime::OwnedHandle> handles;
};

}  // namespace

model::Checkpoint checkpoint_in(const std::filesystem::path& folder) try {
  return model::open_checkpoint(folder);
} catch (const Error& error) {
  runtime::refuse(error.what());
}

Model load_model(const std::filesystem::path& folder, const LoadOptions& options, const OpProvider& provide,
                 runtime::Allocator& allocator, const runtime::Resources& resources, const LoadProgress& progress) {
  const model::Checkpoint checkpoint = checkpoint_in(folder);
  std::vector<Weight> weights = weights_for(checkpoint, options, resources.threads);
  return load_model(checkpoint, weights, options, provide, allocator, resources, progress);
}

std::vector<Weight> weights_for(const model::Checkpoint& checkpoint, const LoadOptions& options,
                                const runtime::Threads& threads) {
  return WeightList(checkpoint, storage_for(options, checkpoint), threads).make();
}

Model load_model(const model::Checkpoint& checkpoint, std::vector<Weight>& weights, const LoadOptions& options,
                 const OpProvider& provide, runtime::Allocator& allocator, const runtime::Resources& resources,
                 const LoadProgress& progress) {
  const model::Config& config = checkpoint.config;
  const Storage storage = storage_for(options, checkpoint);
  const int64_t max_length = max_length_for(options, config);
  Samples samples = options.samples ? in_pieces(*options.samples, config) : Samples{};

  const std::shared_ptr<const runtime::OpLibrary> op = provide("transformer_inference");
  const auto parts = std::make_shared<LoadedParts>();
  parts->memory = load_weights(weights, op->device(), provide, allocator, resources, progress);
  std::optional<TensorView> local_frequencies;
  if (config.local_rope) {
    const std::vector<float> values = config.local_rope->frequencies(1);
    parts->local_frequencies = allocator.allocate(values.size() * sizeof(float));
    const runtime::Stream stream(op->device(), resources.stream);
    stream.copy(parts->local_frequencies.get(), values.data(), values.size() * sizeof(float));
    stream.wait();
    local_frequencies = OpCaller::view(parts->local_frequencies.get(), Type::kFloat32, {std::ssize(values)});
  }
  const runtime::OwnedHandle* handle =
      Describer({*op, resources}, checkpoint, weights, parts->handles).language_model(local_frequencies);

  const auto [least, most] = std::ranges::minmax(config.layers, {}, &model::LayerConfig::window);
  Model model{.op = op,
              .handle = std::shared_ptr<const runtime::OwnedHandle>(parts, handle),
              .layers = std::ssize(config.layers),
              .key_heads = config.key_heads,
              .head_size = config.head_size,
              .width = config.width,
              .vocabulary = config.vocabulary,
              .embeddings = config.vocabulary,
              .type = storage.dtype,
              .window = least.window == 0 ? 0 : most.window,
              .max_length = config.max_length,
              .eos_tokens = config.eos_tokens,
              .rope = config.rope,
              .bos_token = config.bos_token,
              .restarts_rope = config.family->restarts_rope};

  // The model writes the samples as it is now, rounded with no data, since it may not fit the device at full width.
  if (options.weights == "int4" && options.calibrates) {
    if (samples.empty())
      samples = write_samples(model, {std::shared_ptr<void>(), &allocator}, resources, options.on_stage);
    calibrate({checkpoint, weights, model}, samples, provide, allocator, resources, options.on_stage);
  }
  model.max_length = max_length;
  return model;
}

}  // namespace opsmith::engine
