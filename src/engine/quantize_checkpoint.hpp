// `opsmith quantize`: from a plain checkpoint to one in the layout of compressed-tensors.
#pragma once

#include <filesystem>
#include <string>

#include "engine/loader.hpp"

namespace opsmith::engine {

// Loads the model as load_model does, and writes `file`: the blocks' matrices as their codes, and every other tensor as
// the checkpoint has it. Returns config.json's "quantization_config". What cannot be saved is refused before loading.
std::string quantize_checkpoint(const std::filesystem::path& folder, const LoadOptions& options,
                                const std::filesystem::path& file, const OpProvider& provide,
                                runtime::Allocator& allocator, const runtime::Resources& resources,
                                const LoadProgress& progress);

}  // namespace opsmith::engine
