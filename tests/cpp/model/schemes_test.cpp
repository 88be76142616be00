#include "model/schemes.hpp"

#include "model/settings.hpp"
#include "samples.hpp"

namespace opsmith::model {
namespace {

std::vector<Scheme> schemes_of(const std::string& keys) { return read_schemes(Settings::parse("{" + keys + "}")); }

std::string compressed(const std::string& weights, const std::string& format = "pack-quantized") {
  return R"("quant_method": "compressed-tensors", "format": ")" + format +
         R"(", "config_groups": {"g": {"weights": {)" + weights + "}}}";
}

TEST(Schemes, TakeOlderSpellings) {
  EXPECT_EQ(schemes_of(R"("quant_method": "AWQ", "w_bit": 4, "q_group_size": 64, "version": "GEMM")"),
            schemes_of(R"("quant_method": "awq", "bits": 4, "group_size": 64)"));
  EXPECT_EQ(schemes_of(compressed(R"("strategy": "block", "block_structure": "64x256")"))[0].block_rows, 64);
  EXPECT_EQ(schemes_of(R"("quant_method": "fp8", "weight_block_size": [64.0, 128.0])")[0].block_rows, 64);
  EXPECT_EQ(schemes_of(compressed(R"("group_size": -1)")), schemes_of(compressed(R"("strategy": "channel")")));
  EXPECT_TRUE(schemes_of(R"("quant_method": "compressed-tensors", "format": "dense", "transform_config": {},
    "sparsity_config": {}, "config_groups": {"g": {"weights": null}}, "kv_cache_scheme": {"num_bits": 8})")
                  .empty());
}

TEST(Schemes, AreRefusedByTheKeyThatOpsmithLacks) {
  const std::vector<std::pair<std::string, const char*>> cases = {
      {R"("quant_method": "mxfp4")", "quant_method"},
      {R"("quant_method": "awq", "version": "gemv")", "version"},
      {R"("quant_method": "awq", "bits": 8)", "bits"},
      {R"("quant_method": "awq", "backend": "llm-awq")", "backend"},
      {R"("quant_method": "gptq", "group_size": 16)", "group_size"},
      {R"("quant_method": "gptq", "checkpoint_format": "marlin")", "checkpoint_format"},
      {R"("quant_method": "gptq", "checkpoint_format": "gptq", "format": "gptq_v2")", "format"},
      {R"("quant_method": "gptq", "is_marlin_format": true)", "is_marlin_format"},
      {R"("quant_method": "gptq", "rotation": "hadamard")", "rotation"},
      {R"("quant_method": "gptq", "pack_dtype": "int16")", "pack_dtype"},
      {R"("quant_method": "gptq", "dynamic": {"+:a": {"bits": 2}})", "dynamic.+:a.bits"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", "fmt"},
      {R"("quant_method": "fp8", "weight_block_size": [1, 32])", "weight_block_size"},
      {R"("quant_method": "fp8", "weight_scale_semantics": "inverse")", "weight_scale_semantics"},
      {compressed("", "nvfp4-pack-quantized"), "format"},
      {compressed(R"("type": "float", "num_bits": 4)"), "config_groups.g.weights.num_bits"},
      {compressed(R"("strategy": "tensor_group")"), "config_groups.g.weights.strategy"},
      {compressed("") + R"(, "sparsity_config": {"format": "sparse-24-bitmask"})", "sparsity_config.format"},
      {compressed("") + R"(, "transform_config": {"config_groups": {}})", "transform_config"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(fails_saying(Json(each.second).dump() + " is ", [&] { schemes_of(each.first); })) << each.first;
  }
}

}  // namespace
}  // namespace opsmith::model
