// A model's folder, checked: its config, and for each part of the model the tensors that hold it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model/config.hpp"
#include "model/packed_matrix.hpp"
#include "model/safetensors.hpp"

namespace opsmith::model {

// A matrix or a norm. Its tensors have the shapes that the config gives. Null is for what it lacks.
struct Part {
  const StoredTensor* weight = nullptr;  // floats, or the codes of `packed`
  const StoredTensor* bias = nullptr;
  std::shared_ptr<const PackedMatrix> packed{};
};

// As in Family. Without an MLP, `up` is empty.
struct MlpParts {
  std::vector<Part> up;
  Part down;
};

struct BlockParts {
  Part attention_norm;
  std::vector<Part> qkv;
  Part output;
  std::vector<Part> head_norms;
  Part mlp_norm;
  std::vector<Part> post_norms;
  MlpParts mlp;  // beside experts, the shared one
  // All their matrices before the activation are stored alike, and so are all after it. None has an input order.
  std::vector<MlpParts> experts;
  Part router;
  Part shared_gate;
};

struct Checkpoint {
  Config config;
  // The parts point to them. Experts have the names and shapes of published checkpoints, whatever the files have.
  std::unique_ptr<const StoredTensors> tensors;
  Part token_table;
  Part position_table;
  std::vector<BlockParts> blocks;
  Part final_norm;
  Part head;                            // if tied, it has the token table's weight
  std::map<std::string, Part> modules;  // the same parts, by their names in transformers 4's text model with a head

  // The config's, or else the tensors'.
  Type dtype() const;
  bool is_quantized() const;
};

// Throws Error, naming the file and the key or tensor, unless the config and the tensors agree and every tensor that
// could count is used.
Checkpoint open_checkpoint(const std::filesystem::path& folder);

}  // namespace opsmith::model
