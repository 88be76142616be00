#include "model/checkpoint.hpp"

#include "samples.hpp"

namespace opsmith::model {
namespace {

// A tied Llama of one block, with `changes` merged into its tensors' shapes. Null removes one.
void write_llama(const Tree& tree, const char* changes) {
  tree.write("config.json", R"({"model_type": "llama", "vocab_size": 3, "hidden_size": 4, "intermediate_size": 5,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": true})");
  Json shapes = Json::parse(R"({"model.embed_tokens.weight": [3, 4], "model.norm.weight": [4]})");
  const Json block =
      Json::parse(R"({"input_layernorm": [4], "post_attention_layernorm": [4], "self_attn.q_proj": [4, 4],
    "self_attn.k_proj": [2, 4], "self_attn.v_proj": [2, 4], "self_attn.o_proj": [4, 4], "mlp.gate_proj": [5, 4],
    "mlp.up_proj": [5, 4], "mlp.down_proj": [4, 5]})");
  for (const auto& [name, shape] : block.items()) shapes["model.layers.0." + name + ".weight"] = shape;
  shapes.merge_patch(Json::parse(changes));
  tree.write("model.safetensors", safetensors_of(shapes));
}

TEST(Checkpoint, TiesTheHeadUnlessItDiffers) {
  const Tree tree;
  const auto is_tied = [&] {
    const Checkpoint checkpoint = open_checkpoint(tree / "");
    return checkpoint.head.weight == checkpoint.token_table.weight;
  };
  for (const char* changes :
       {R"({"model.layers.0.self_attn.rotary_emb.inv_freq": [1]})",
        R"({"lm_head.weight": [3, 4], "model.embed_tokens.weight": null})", R"({"lm_head.weight": [3, 4]})"}) {
    write_llama(tree, changes);
    EXPECT_TRUE(is_tied()) << changes;
  }
  std::string file = read_file(tree / "model.safetensors");
  file[open_safetensors(tree / "model.safetensors").at("lm_head.weight").offset + 47] = 1;
  tree.write("model.safetensors", file);
  EXPECT_FALSE(is_tied());
}

TEST(Checkpoint, RefusesTensorsThatDisagreeWithTheConfig) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"model.layers.0.mlp.up_proj.weight": null})", "calls for the tensor \"model.layers.0.mlp.up_proj.weight\""},
      {R"({"model.embed_tokens.weight": null})", "calls for the tensor \"model.embed_tokens.weight\""},
      {R"({"model.embed_tokens.weight": [4, 3]})", "has the shape [4,3], but config.json calls for [3,4]"},
      {R"({"model.layers.0.self_attn.q_proj.bias": [4]})", "q_proj.bias\" has no place"},
      {R"({"model.layers.1.input_layernorm.weight": [4]})", "layers.1.input_layernorm.weight\" has no place"},
      {R"({"lm_head.bias": [3]})", "model.safetensors: \"lm_head.bias\" has no place"}};
  const Tree tree;
  const auto open = [&] { open_checkpoint(tree / ""); };
  for (const auto& [changes, words] : cases) {
    write_llama(tree, changes);
    EXPECT_TRUE(fails_saying(words, open));
  }
  write_llama(tree, "{}");
  std::string file = read_file(tree / "model.safetensors");
  tree.write("model.safetensors", file.replace(file.find("F32"), 3, "I32"));
  EXPECT_TRUE(fails_saying("is I32, but must be F32", open));
}

// A Mixtral of one block, whose experts are as transformers 5 holds them.
Json stacked_mixtral(const Tree& tree) {
  tree.write("config.json", R"({"model_type": "mixtral", "vocab_size": 3, "hidden_size": 4, "intermediate_size": 5,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2})");
  return Json::parse(R"({"embed_tokens.weight": [3, 4], "norm.weight": [4], "lm_head.weight": [3, 4],
    "layers.0.input_layernorm.weight": [4], "layers.0.post_attention_layernorm.weight": [4],
    "layers.0.self_attn.q_proj.weight": [4, 4], "layers.0.self_attn.k_proj.weight": [2, 4],
    "layers.0.self_attn.v_proj.weight": [2, 4], "layers.0.self_attn.o_proj.weight": [4, 4],
    "layers.0.mlp.gate.weight": [2, 4], "layers.0.mlp.experts.gate_up_proj": [2, 10, 4],
    "layers.0.mlp.experts.down_proj": [2, 4, 5]})");
}

TEST(Checkpoint, RefusesExpertsThatDisagreeWithTheConfig) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"layers.0.mlp.experts.gate_up_proj": [2, 4, 10]})", "[2,4,10], but config.json calls for [2,10,4]"},
      {R"({"layers.0.mlp.experts.down_proj": null})", "the tensor \"layers.0.block_sparse_moe.experts.0.w2.weight\""},
      {R"({"layers.0.block_sparse_moe.experts.1.w3.weight": [5, 4]})", "experts that have tensors of their own too"},
      {R"({"layers.0.block_sparse_moe.experts.2.w1.weight": [5, 4]})", "experts.2.w1.weight\" has no place"},
      {R"({"layers.0.block_sparse_moe.gate.weight": [2, 4]})", "mlp.gate.weight\" has no place"},
      {R"({"layers.0.mlp.gate.bias": [2]})", "gate.bias\" has no place"},
      {R"({"vision_tower.weight": [2]})", "vision_tower.weight\" has no place"}};
  const Tree tree;
  for (const auto& [changes, words] : cases) {
    Json shapes = stacked_mixtral(tree);
    shapes.merge_patch(Json::parse(changes));
    tree.write("model.safetensors", safetensors_of(shapes));
    EXPECT_TRUE(fails_saying(words, [&] { open_checkpoint(tree / ""); }));
  }
}

TEST(CheckpointFuzz, SlicesOfStackedExpertsLieInTheFile) {
  const Tree tree;
  const std::string file = safetensors_of(stacked_mixtral(tree));
  tree.write("model.safetensors", file);
  const Json original = Json::parse(read_file(tree / "config.json"));
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a run must repeat
  int accepted = 0;
  for (int round = 0; round < fuzz_rounds(); ++round) {
    const std::string text = mutated(original, random);
    tree.write("config.json", text);
    try {
      const Checkpoint checkpoint = open_checkpoint(tree / "");
      for (const auto& [name, part] : checkpoint.modules) {
        ASSERT_LE(part.weight->offset + part.weight->bytes, file.size()) << text;
      }
      ++accepted;
    } catch (const Error& error) {
      ASSERT_STRNE(error.what(), "");
    }
  }
  EXPECT_GT(accepted, fuzz_rounds() / 10);
}

}  // namespace
}  // namespace opsmith::model
