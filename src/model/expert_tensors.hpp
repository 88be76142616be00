// Published checkpoints have a tensor for each matrix of each expert. transformers 5 holds a layer's experts in two
// stacked tensors, and saves them so if it is asked to.
#pragma once

#include <string>

#include "model/config.hpp"
#include "model/safetensors.hpp"

namespace opsmith::model {

// The name in a block under which a family with experts publishes them.
const std::string& published_mlp(const Family& family);

// Gives transformers 5's names their published form, and replaces its stacked tensors with their slices. `base` is the
// prefix of the base's tensors. Throws Error for a stacked tensor that disagrees with the config.
void name_experts_as_published(StoredTensors& tensors, const Config& config, const std::string& base);

}  // namespace opsmith::model
