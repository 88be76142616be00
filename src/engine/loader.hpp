// From a folder with config.json and safetensors files to a model that is ready to run.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/model.hpp"
#include "engine/samples.hpp"

namespace opsmith::model {
struct Checkpoint;
}

namespace opsmith::runtime {
class Allocator;
}

namespace opsmith::engine {

struct LoadOptions {
  // Of the weights and the KV cache. By default the checkpoint's own.
  std::optional<Type> dtype{};
  // How the matrices are stored: float16, bfloat16, int8, int4, fp8_e4m3 or fp6_e3m2. Empty for `dtype`, and for a
  // checkpoint that is quantized already.
  std::string weights{};
  // At most the model's own limit, which is the default.
  std::optional<int64_t> max_model_len{};
  // Whether int4 is calibrated, and on what. By default the model writes its own samples.
  bool calibrates = true;
  std::optional<Samples> samples{};
  StageProgress on_stage{};  // of the work after loading
};

// Gives the bundled op of that name, loaded for the model's device.
using OpProvider = std::function<std::shared_ptr<const runtime::OpLibrary>(const std::string& name)>;

// Counts the checkpoint's bytes. It may throw to cancel the load.
using LoadProgress = std::function<void(int64_t done, int64_t total)>;

// model::open_checkpoint, which throws CallError here.
model::Checkpoint checkpoint_in(const std::filesystem::path& folder);

// The options, the config and every tensor's name, type and shape are checked before an op is asked for or a weight is
// read. Throws CallError: OPSMITH_INVALID_ARGUMENT names the option or file at fault. The weights are ready on every
// stream when this returns.
Model load_model(const std::filesystem::path& folder, const LoadOptions& options, const OpProvider& provide,
                 runtime::Allocator& allocator, const runtime::Resources& resources, const LoadProgress& progress);

// The same in two steps, for a caller that needs the weights. The model keeps their memory alive.
struct Weight;
std::vector<Weight> weights_for(const model::Checkpoint& checkpoint, const LoadOptions& options,
                                const runtime::Threads& threads);
Model load_model(const model::Checkpoint& checkpoint, std::vector<Weight>& weights, const LoadOptions& options,
                 const OpProvider& provide, runtime::Allocator& allocator, const runtime::Resources& resources,
                 const LoadProgress& progress);

}  // namespace opsmith::engine
