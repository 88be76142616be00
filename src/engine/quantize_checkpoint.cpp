#include "engine/quantize_checkpoint.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "engine/compressed_tensors.hpp"
#include "engine/weights.hpp"
#include "model/checkpoint.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

std::string module_of(const model::StoredTensor& tensor) { return tensor.name.substr(0, tensor.name.rfind('.')); }

// As compressed-tensors' `ignore` lists them.
std::vector<std::string> plain_modules_of(const model::Checkpoint& checkpoint) {
  const model::Family& family = *checkpoint.config.family;
  std::vector<std::string> names = {family.head};
  for (const model::BlockParts& block : checkpoint.blocks) {
    for (const model::Part& part : {block.router, block.shared_gate}) {
      if (part.weight != nullptr) names.push_back(module_of(*part.weight));
    }
  }
  if (!checkpoint.config.is_multimodal) return names;
  // Their prefixes differ between versions of transformers.
  for (const std::string& module : family.multimodal->unread) names.push_back("re:.*" + module + ".*");
  names.push_back("re:.*" + family.head);
  return names;
}

// Its readers find the weights wherever they lie by then.
QuantizedModel to_be_saved(const model::Checkpoint& checkpoint, const std::vector<Weight>& weights,
                           const std::optional<runtime::Stream>& stream) {
  const auto reader = [&stream](std::byte* const& from) {
    return [&stream, &from](std::byte* to, size_t bytes) {
      stream->copy(to, from, bytes);
      stream->wait();
    };
  };
  QuantizedModel saved{.dtype = checkpoint.dtype(), .plain_modules = plain_modules_of(checkpoint)};
  std::map<const model::StoredTensor*, const Weight*> coded;
  for (const Weight& weight : weights) {
    if (weight.quantization && weight.source != checkpoint.head.weight) coded[weight.source] = &weight;
  }
  for (const auto& [name, tensor] : *checkpoint.tensors) {
    if (const auto found = coded.find(&tensor); found != coded.end()) {
      const Weight& weight = *found->second;
      saved.matrices.push_back({module_of(tensor), weight.quantization->format, weight.rows(), weight.columns(),
                                weight.quantization->group_size, weight.is_transposed, reader(weight.data),
                                reader(weight.scales)});
      continue;
    }
    const auto read = [&stored = tensor](std::byte* to, size_t bytes) {
      stored.file->read(stored.offset, bytes, to);
      if (!stored.file->has_changed()) return;
      runtime::refuse(printable(to_utf8(stored.file->path())) + " was changed while it was quantized");
    };
    saved.tensors.push_back({name, tensor.dtype, tensor.shape, tensor.bytes, read});
  }
  return saved;
}

}  // namespace

std::string quantize_checkpoint(const std::filesystem::path& folder, const LoadOptions& options,
                                const std::filesystem::path& file, const OpProvider& provide,
                                runtime::Allocator& allocator, const runtime::Resources& resources,
                                const LoadProgress& progress) {
  const model::Checkpoint checkpoint = checkpoint_in(folder);
  std::vector<Weight> weights = weights_for(checkpoint, options, resources.threads);
  std::optional<runtime::Stream> stream;
  const QuantizedModel saved = to_be_saved(checkpoint, weights, stream);
  std::string config = quantization_config(saved);

  const Model model = load_model(checkpoint, weights, options, provide, allocator, resources, progress);
  stream.emplace(model.op->device(), resources.stream);
  write_compressed_tensors(saved, file, options.on_stage);
  return config;
}

}  // namespace opsmith::engine
