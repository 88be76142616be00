// What the runner needs to know of a model. loader.hpp makes one from a folder, and the bridge from torch's tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "model/rope.hpp"
#include "opsmith/tensor.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::engine {

struct Model {
  std::shared_ptr<const runtime::OpLibrary> op;        // transformer_inference, for the model's device
  std::shared_ptr<const runtime::OwnedHandle> handle;  // from its language_model; keeps the weights alive
  int64_t layers = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  int64_t width = 0;
  int64_t vocabulary = 0;      // the head's rows
  int64_t embeddings = 0;      // the token table's rows
  Type type = Type::kFloat32;  // of the KV cache
  int64_t window = 0;          // the largest sliding window if every layer has one, else 0
  int64_t max_length = 0;      // of a prompt and its output together
  std::vector<int32_t> eos_tokens{};
  std::optional<model::Rope> rope{};
  std::optional<int64_t> bos_token{};
  // Whether a sequence that reaches the length at which RoPE changes is computed again, as a prompt of that length.
  bool restarts_rope = false;

  int64_t restart_length() const { return rope && restarts_rope ? rope->steady_below() : 0; }
};

}  // namespace opsmith::engine
