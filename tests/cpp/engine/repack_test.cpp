// tests/python/llm compares the values with those of each format's makers.
#include "engine/repack.hpp"

#include <algorithm>
#include <numeric>

#include "model/samples.hpp"
#include "model/settings.hpp"

namespace opsmith::engine {
namespace {

using model::Json;

// For a matrix of 11 rows and 161 columns: a quantization_config, and each tensor's type and shape.
constexpr const char* kSamples = R"([
  [{"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
   {"qweight": ["I32", [161, 2]], "qzeros": ["I32", [6, 2]], "scales": ["F16", [6, 11]]}],
  [{"quant_method": "gptq", "bits": 4, "group_size": 96, "desc_act": true, "meta": {"quantizer": ["gptqmodel:1"]}},
   {"qweight": ["I32", [21, 11]], "qzeros": ["I32", [2, 2]], "scales": ["F32", [2, 11]], "g_idx": ["I32", [161]]}],
  [{"quant_method": "gptq", "group_size": -1, "format": "gptq_v2", "dynamic": {"a": {"bits": 8, "group_size": 96}}},
   {"qweight": ["I32", [41, 11]], "qzeros": ["I32", [2, 3]], "scales": ["F16", [2, 11]], "g_idx": ["I32", [161]]}],
  [{"quant_method": "compressed-tensors", "format": "pack-quantized",
    "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 96, "symmetric": false, "actorder": "group"}}}},
   {"weight_packed": ["I32", [11, 21]], "weight_scale": ["BF16", [11, 2]], "weight_zero_point": ["I32", [2, 2]],
    "weight_g_idx": ["I32", [161]]}],
  [{"quant_method": "compressed-tensors", "config_groups": {"a": {"format": "int-quantized",
    "weights": {"strategy": "block", "block_structure": [4, 64], "symmetric": false}}}},
   {"weight": ["I8", [11, 161]], "weight_scale": ["F32", [3, 3]], "weight_zero_point": ["I8", [3, 3]]}],
  [{"quant_method": "fp8", "weight_block_size": [8, 128]},
   {"weight": ["F8_E4M3", [11, 161]], "weight_scale_inv": ["F32", [2, 2]]}],
  [{"quant_method": "fp8"}, {"weight": ["F8_E4M3", [11, 161]], "weight_scale": ["F32", []]}]])";

// Random bytes that are finite in every type, but for group indices, which are scattered among groups of 96.
std::string file_of(const Json& tensors, std::mt19937& random) {
  Json header = Json::object();
  std::string data;
  for (const auto& [suffix, entry] : tensors.items()) {
    const std::string dtype = entry.at(0);
    size_t bytes = dtype.ends_with("32") ? 4 : dtype.ends_with("16") ? 2 : 1;
    for (const size_t size : entry.at(1)) bytes *= size % 4097;
    header["m." + suffix] = {
        {"dtype", dtype}, {"shape", entry[1]}, {"data_offsets", {data.size(), data.size() + bytes}}};
    for (size_t at = 0; at < std::min<size_t>(bytes, 1 << 16); ++at) {
      const bool is_index = suffix.ends_with("g_idx") && random() % 20000 != 0;
      data += static_cast<char>(is_index ? at % 4 == 0 && at / 4 * 10 % 161 >= 96 : random() & 0xbb);
    }
  }
  return model::safetensors_file(header.dump(), 0) + data;
}

// Each row's codes, then its scales.
std::vector<std::string> rows_of(const model::PackedMatrix& matrix, std::span<const int32_t> order, char filler) {
  const size_t scale_bytes = matrix.groups() * sizeof(float);
  std::vector<char> codes(matrix.rows * matrix.row_bytes(), filler);
  std::vector<char> scales(matrix.rows * scale_bytes, filler);
  repack(matrix, order, {}, reinterpret_cast<std::byte*>(codes.data()), reinterpret_cast<std::byte*>(scales.data()));
  std::vector<std::string> rows(matrix.rows);
  for (size_t row = 0; row < rows.size(); ++row) {
    rows[row]
        .append(&codes[row * matrix.row_bytes()], matrix.row_bytes())
        .append(&scales[row * scale_bytes], scale_bytes);
  }
  return rows;
}

TEST(Repack, RefusesADamagedMatrixOrWritesAllOfItInAnyOrderOfRows) {
  const Json samples = Json::parse(kSamples);
  const Tree tree;
  std::vector<int32_t> backwards(11);
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a run must repeat
  std::vector<int> accepted(samples.size());
  for (int round = 0; round < model::fuzz_rounds(); ++round) {
    const size_t index = round % samples.size();
    Json sample;
    try {
      sample = Json::parse(model::mutated(samples[index], random));
      tree.write("model.safetensors", file_of(sample.at(1), random));
    } catch (const Json::exception&) {
      continue;
    }
    try {
      const std::vector<model::Scheme> schemes = model::read_schemes({sample[0], ""});
      const model::StoredTensors tensors = model::open_safetensors(tree / "model.safetensors");
      if (schemes.empty() || model::codes_of(tensors, "m") == nullptr) continue;
      const model::PackedMatrix matrix = model::find_packed_matrix(tensors, schemes, "m", 11, 161);
      std::vector<std::string> reversed = rows_of(matrix, backwards, 0);
      std::ranges::reverse(reversed);
      ASSERT_EQ(rows_of(matrix, {}, -1), reversed) << sample;
      ++accepted[index];
    } catch (const Error& error) {
      ASSERT_STRNE(error.what(), "");
    }
  }
  EXPECT_GT(std::ranges::min(accepted), 0);
}

TEST(Repack, RefusesTheNanOfFp8) {
  const Tree tree;
  const char* header = R"({"m.weight": {"dtype": "F8_E4M3", "shape": [1, 2], "data_offsets": [4, 6]},
                           "m.weight_scale": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})";
  tree.write("model.safetensors", model::safetensors_file(header, 5) + "\xff");
  const model::StoredTensors tensors = model::open_safetensors(tree / "model.safetensors");
  const model::PackedMatrix matrix = model::find_packed_matrix(tensors, {{.is_fp8 = true}}, "m", 1, 2);
  EXPECT_TRUE(fails_saying("\"m.weight\" holds NaN", [&] { rows_of(matrix, {}, 0); }));
}

}  // namespace
}  // namespace opsmith::engine
