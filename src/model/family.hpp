// The model families, a row of data each. The loader and init_inference read the same rows.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace opsmith::model {

enum class NormKind { kLayer, kRms };

// Which layers keep to the config's sliding_window.
enum class Windows { kNone, kAll, kByLayer };

// The config's value for `key`, or `otherwise` if there is no such key.
struct Switch {
  std::string key{};
  bool otherwise = false;
};

// Names are those of transformers' modules, which also name a checkpoint's tensors:
//
//   base.blocks.7.attention.qkv[0].weight     model.layers.7.self_attn.q_proj.weight
//
// What a row leaves out is as in Llama.
struct Family {
  std::string model_type;    // in config.json
  std::string class_prefix;  // of transformers' classes
  std::string generator = "ForCausalLM";

  std::string base = "model";
  std::string head = "lm_head";  // beside the base
  // In the base. A family has either learned positions or RoPE.
  std::string token_table = "embed_tokens";
  std::string position_table{};
  std::string blocks = "layers";
  std::string final_norm = "norm";
  // In a block.
  std::string attention_norm = "input_layernorm";
  std::string attention = "self_attn";
  std::string mlp_norm = "post_attention_layernorm";
  std::string mlp = "mlp";
  // In the attention: three matrices, or one with all their rows; and no norms, or one for queries and one for keys.
  std::vector<std::string> qkv = {"q_proj", "k_proj", "v_proj"};
  std::string output = "o_proj";
  std::vector<std::string> head_norms{};
  // In the MLP: one matrix, or a gate and the matrix that it multiplies.
  std::vector<std::string> up = {"gate_proj", "up_proj"};
  std::string down = "down_proj";

  NormKind norm = NormKind::kRms;
  bool transposed = false;  // the blocks' matrices are stored as [inputs, outputs]
  Windows windows = Windows::kNone;
  Switch qkv_bias{};
  Switch output_bias{};
  Switch mlp_bias{};
  Switch scales_by_head_size{.otherwise = true};  // attention scores are divided by sqrt(head_size)
  Switch scales_by_layer{};                       // and by the layer's number, from 1

  // Llama's name for a key of config.json, and the family's own.
  std::vector<std::pair<std::string, std::string>> renamed{};
  // A JSON object, with Llama's names: what transformers assumes for a key that config.json lacks.
  std::string defaults;
};

const std::vector<Family>& families();

}  // namespace opsmith::model
