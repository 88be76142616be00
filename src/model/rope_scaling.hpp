// RoPE's frequencies under each of transformers' scalings: default, linear, dynamic, yarn, llama3 and longrope.
#pragma once

#include <cstdint>
#include <optional>

#include "model/family.hpp"
#include "model/rope.hpp"
#include "model/settings.hpp"

namespace opsmith::model {

struct Ropes {
  Rope global;
  std::optional<Rope> local;  // if the family has one; it is the same at every length
  int64_t max_length = 0;     // max_position_embeddings, as the scalings stretch it
};

// Reads rope_theta, rope_scaling and rope_local_base_freq, as transformers 4 writes them, or rope_parameters. Throws
// Error.
Ropes read_ropes(const Settings& config, const Family& family, int64_t head_size, int64_t max_positions);

}  // namespace opsmith::model
