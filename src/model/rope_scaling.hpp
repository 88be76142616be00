// RoPE's frequencies under each of transformers' scalings: default, linear, dynamic, yarn, llama3 and longrope.
#pragma once

#include <cstdint>

#include "model/rope.hpp"
#include "model/settings.hpp"

namespace opsmith::model {

struct ScaledRope {
  Rope rope;
  int64_t max_length = 0;  // max_position_embeddings, as the scaling stretches it
};

// Reads rope_theta and rope_scaling, as transformers 4 writes them, or rope_parameters. Throws Error.
ScaledRope read_rope(const Settings& config, int64_t head_size, int64_t max_positions);

}  // namespace opsmith::model
