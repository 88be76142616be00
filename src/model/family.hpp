// The model families, a row of data each. The loader and init_inference read the same rows.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace opsmith::model {

enum class NormKind { kLayer, kRms };

// Which layers keep to the config's sliding_window, unless its layer_types says.
enum class Windows {
  kNone,
  kAll,
  kFromLayer,  // those from max_window_layers on
  kByPattern,  // all but each sliding_window_pattern-th
  kByList,     // versions of transformers differ, so layer_types must say
};

// The config's value for `key`, or `otherwise` if there is no such key.
struct Switch {
  std::string key{};
  bool otherwise = false;
};

// The config's value for `key`, to a power. Without a key, or if its value is null, there is no factor.
struct Factor {
  std::string key{};
  double power = 1;
};

// A mixture of experts (MoE) in the place of the MLP. Its names are in the MLP.
struct Experts {
  std::string old_mlp{};  // the MLP's name before transformers 5, if it had another; checkpoints keep it
  std::string router = "gate";
  std::string list = "experts";
  // In each expert of the list, as checkpoints and transformers 4 have them.
  std::vector<std::string> up = {"gate_proj", "up_proj"};
  std::string down = "down_proj";
  // Or in the list itself, as transformers 5 has them: [experts, rows, columns], with the gate's rows first.
  std::string stacked_up = "gate_up_proj";
  std::string stacked_down = "down_proj";
  // Optional: an MLP with the family's names that every token takes, and the row whose sigmoid weighs it.
  std::string shared{};
  std::string shared_gate{};
  std::string width_key = "moe_intermediate_size";
  Switch normalizes{"norm_topk_prob"};  // a token's weights are scaled to add up to 1
  bool in_every_layer = false;          // or else decoder_sparse_step and mlp_only_layers leave some layers an MLP
};

// A model of text and images, whose text stack is of the family.
struct Multimodal {
  std::string model_type;
  std::string generator = "ForConditionalGeneration";
  std::string text_config = "text_config";
  std::string text_model = "language_model";
  std::vector<std::string> unread = {"vision_tower", "multi_modal_projector"};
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
  std::string stack = "Model";
  std::string package = model_type;  // in transformers.models
  std::string published_code{};      // what the makers' auto_map names, if transformers has the same code
  std::optional<Multimodal> multimodal{};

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
  std::vector<std::string> post_norms{};  // none, or those of the attention's output and of the MLP's
  // In the attention: three matrices, or one with all their rows; and no norms, or one for queries and one for keys.
  std::vector<std::string> qkv = {"q_proj", "k_proj", "v_proj"};
  std::string output = "o_proj";
  std::vector<std::string> head_norms{};
  // In the MLP: one matrix, or a gate and the matrix that it multiplies.
  std::vector<std::string> up = {"gate_proj", "up_proj"};
  bool fuses_gate = false;  // the one matrix has a gate's rows, and then those that they multiply
  std::string down = "down_proj";
  std::optional<Experts> experts{};

  NormKind norm = NormKind::kRms;
  double norm_offset = 0;   // 0 or 1, which is added to every RMSNorm's weights
  bool transposed = false;  // the blocks' matrices are stored as [inputs, outputs]
  Windows windows = Windows::kNone;
  Switch uses_window{.otherwise = true};
  Switch qkv_bias{};
  Switch output_bias{};
  Switch mlp_bias{};
  Switch scales_by_head_size{.otherwise = true};  // attention scores are divided by sqrt(head_size)
  Switch scales_by_layer{};                       // and by the layer's number, from 1
  Factor attention_scale{};                       // of the scores, in place of those two
  Factor table_scale{};                           // of the token table's rows
  Factor embedding_scale{};                       // of those, and of embeddings that are given in their place
  Factor residual_scale{};                        // of what each layer adds to the residual stream
  Factor logit_scale{};
  Factor logit_cap{};  // logits become cap * tanh(logits / cap)

  bool partial_rope = false;  // RoPE turns only the first partial_rotary_factor of each head
  bool local_rope = false;    // layers with a window have a RoPE of their own
  // When a sequence outgrows original_max_position_embeddings, all its keys are made again with LongRoPE's long
  // factors.
  bool restarts_rope = false;
  std::vector<std::string> longrope_aliases{};  // the rope_types that older configs have for it

  // Llama's name for a key of config.json, and the family's own.
  std::vector<std::pair<std::string, std::string>> renamed{};
  // A JSON object, with Llama's names: what transformers assumes for a key that config.json lacks.
  std::string defaults;
};

const std::vector<Family>& families();

}  // namespace opsmith::model
