// Writes a model's tensors as a safetensors file in the layout of compressed-tensors, for N outputs and K inputs:
//
//   integers   weight_packed      int32 [N, K * bits / 32]; the first code lowest, each plus 2^(bits - 1)
//              weight_zero_point  int32 [N * bits / 32, groups]; packed in the same way, but down the columns
//              weight_shape       int64 [2]
//   FP8        weight             E4M3 [N, K]
//   both       weight_scale       [N, groups]
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "engine/samples.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith::engine {

// Fills `bytes` of host memory. Tensors are asked for one at a time, so they need never all be on the host.
using ReadBytes = std::function<void(std::byte* to, size_t bytes)>;

struct PlainTensor {
  std::string name;
  std::string dtype;  // as safetensors spells it
  std::vector<int64_t> shape;
  uint64_t bytes = 0;
  ReadBytes read;
};

// As the op's quantized_matrix takes it.
struct CodedMatrix {
  std::string module;
  std::string format;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t group_size = 0;
  bool is_conv1d = false;
  ReadBytes read_codes{};
  ReadBytes read_scales{};
};

struct QuantizedModel {
  Type dtype = Type::kFloat32;
  std::vector<PlainTensor> tensors{};
  std::vector<CodedMatrix> matrices{};
  std::vector<std::string> plain_modules{};  // the names of its other nn.Linear modules
};

// config.json's "quantization_config", as JSON. It reads no tensor. Throws CallError if the standard cannot hold them.
std::string quantization_config(const QuantizedModel& model);

// Every weight keeps its value exactly.
void write_compressed_tensors(const QuantizedModel& model, const std::filesystem::path& file,
                              const StageProgress& progress);

}  // namespace opsmith::engine
