#include "engine/compressed_tensors.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <system_error>

#include "base/text.hpp"
#include "model/cast.hpp"
#include "model/messages.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

// The release of compressed-tensors whose layout this is.
constexpr const char* kLayoutVersion = "0.21.0";

int64_t whole_parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

// transformers can dequantize only a checkpoint whose matrices have one scheme.
struct SavedScheme {
  bool is_fp8 = false;
  bool has_zero_points = false;
  int64_t bits = 8;
  int64_t group_size = 0;
  bool has_short_groups = false;

  explicit SavedScheme(const std::vector<CodedMatrix>& matrices) {
    if (matrices.empty()) runtime::refuse("the model has no quantized matrices");
    const std::string& format = matrices.front().format;
    is_fp8 = format == "fp8_e4m3";
    has_zero_points = format.ends_with("_zero_point");
    bits = format.starts_with("int4") ? 4 : 8;
    if (!is_fp8 && !format.starts_with("int")) {
      runtime::refuse("compressed-tensors cannot hold " + format + " weights\n  fix: use int4, int8 or fp8_e4m3");
    }
    // Its groups must divide every row, so a scale may be repeated in smaller ones. FP8 can have blocks, which need
    // not.
    for (const CodedMatrix& matrix : matrices) {
      // transformers would leave such a matrix with random values.
      if (matrix.is_conv1d) {
        runtime::refuse(
            "compressed-tensors cannot hold GPT-2's Conv1D matrices\n"
            "  fix: quantize the model as it is loaded, with weights=");
      }
      if (matrix.format != format) {
        runtime::refuse("the matrices must have one format, but " + model::shown(matrices.front().module) + " is " +
                        format + " and " + model::shown(matrix.module) + " is " + matrix.format);
      }
      group_size = std::gcd(group_size, is_fp8 ? matrix.group_size : std::gcd(matrix.group_size, matrix.columns));
      has_short_groups = has_short_groups || (is_fp8 && matrix.columns % matrix.group_size != 0);
      if (group_size >= 32) continue;
      runtime::refuse("compressed-tensors needs whole groups, so a multiple of 32 inputs, but " +
                      model::shown(matrix.module) + " has " + std::to_string(matrix.columns));
    }
  }

  uint32_t zero_point_mask() const { return has_zero_points ? (1U << bits) - 1 : 0; }
};

// The op's words, [rows, groups], with one for each of the scheme's groups.
std::vector<uint32_t> words_of(const CodedMatrix& matrix, const SavedScheme& scheme) {
  const int64_t stored_groups = whole_parts(matrix.columns, matrix.group_size);
  std::vector<uint32_t> stored(matrix.rows * stored_groups);
  matrix.read_scales(reinterpret_cast<std::byte*>(stored.data()), stored.size() * sizeof(uint32_t));
  std::vector<uint32_t> words;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t column = 0; column < matrix.columns; column += scheme.group_size) {
      words.push_back(stored[row * stored_groups + column / matrix.group_size]);
    }
  }
  return words;
}

// Returns whether `type` holds them exactly.
bool write_scales(const CodedMatrix& matrix, const SavedScheme& scheme, Type type, std::byte* to) {
  std::vector<uint32_t> scales = words_of(matrix, scheme);
  for (uint32_t& scale : scales) scale &= ~scheme.zero_point_mask();
  std::vector<uint32_t> again(scales.size());
  return model::cast(reinterpret_cast<std::byte*>(scales.data()), Type::kFloat32, to, type, std::ssize(scales)) &&
         model::cast(to, type, reinterpret_cast<std::byte*>(again.data()), Type::kFloat32, std::ssize(scales)) &&
         again == scales;
}

// transformers casts scales to the model's type, and may decode in the scales' own. So they have the model's type,
// unless that would round them.
PlainTensor scales_of(const CodedMatrix& matrix, const SavedScheme& scheme, Type dtype) {
  const int64_t groups = whole_parts(matrix.columns, scheme.group_size);
  std::vector<std::byte> trial(matrix.rows * groups * size_of(dtype));
  const Type type = write_scales(matrix, scheme, dtype, trial.data()) ? dtype : Type::kFloat32;
  const auto read = [&matrix, &scheme, type](std::byte* to, size_t /*bytes*/) {
    if (write_scales(matrix, scheme, type, to)) return;
    runtime::refuse(model::shown(matrix.module) + " has a scale that is NaN or infinite");
  };
  const char* name = type == Type::kFloat32 ? "F32" : type == Type::kFloat16 ? "F16" : "BF16";
  const uint64_t bytes = matrix.rows * groups * size_of(type);
  return {matrix.module + ".weight_scale", name, {matrix.rows, groups}, bytes, read};
}

PlainTensor zero_points_of(const CodedMatrix& matrix, const SavedScheme& scheme) {
  const int64_t groups = matrix.columns / scheme.group_size;
  const int64_t packed_rows = whole_parts(matrix.rows * scheme.bits, 32);
  const auto read = [&matrix, &scheme, groups](std::byte* to, size_t bytes) {
    const std::vector<uint32_t> words = words_of(matrix, scheme);
    std::vector<uint32_t> packed(bytes / sizeof(uint32_t));
    for (int64_t index = 0; index < std::ssize(words); ++index) {
      const uint32_t zero_point = (words[index] & scheme.zero_point_mask()) ^ 1U << (scheme.bits - 1);
      const int64_t bit = index / groups * scheme.bits;
      packed[bit / 32 * groups + index % groups] |= zero_point << bit % 32;
    }
    std::memcpy(to, packed.data(), bytes);
  };
  return {matrix.module + ".weight_zero_point",
          "I32",
          {packed_rows, groups},
          packed_rows * groups * sizeof(uint32_t),
          read};
}

void add_tensors_of(const CodedMatrix& matrix, const SavedScheme& scheme, Type dtype, std::vector<PlainTensor>& to) {
  const std::vector<int64_t> shape = {matrix.rows, matrix.columns};
  const uint64_t code_bytes = matrix.rows * matrix.columns * scheme.bits / 8;
  to.push_back(scales_of(matrix, scheme, dtype));
  if (scheme.is_fp8) return to.push_back({matrix.module + ".weight", "F8_E4M3", shape, code_bytes, matrix.read_codes});

  // Flipping the top bit of a code in two's complement adds 2^(bits - 1).
  const auto read_packed = [&matrix, top_bits = std::byte(scheme.bits == 4 ? 0x88 : 0x80)](std::byte* codes,
                                                                                           size_t bytes) {
    matrix.read_codes(codes, bytes);
    std::for_each_n(codes, bytes, [top_bits](std::byte& byte) { byte ^= top_bits; });
  };
  to.push_back({matrix.module + ".weight_packed",
                "I32",
                {matrix.rows, matrix.columns * scheme.bits / 32},
                code_bytes,
                read_packed});
  const auto read_shape = [shape](std::byte* sizes, size_t bytes) { std::memcpy(sizes, shape.data(), bytes); };
  to.push_back({matrix.module + ".weight_shape", "I64", {2}, 2 * sizeof(int64_t), read_shape});
  if (scheme.has_zero_points) to.push_back(zero_points_of(matrix, scheme));
}

uint64_t element_bytes(const PlainTensor& tensor) {
  const int64_t count = std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
  return count == 0 ? 0 : tensor.bytes / count;
}

void write_safetensors(std::vector<PlainTensor> tensors, const std::filesystem::path& file,
                       const StageProgress& progress) {
  // The widest elements come first, after a padded header, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(), element_bytes);
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t total = 0;
  for (const PlainTensor& tensor : tensors) {
    entries[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {total, total + tensor.bytes}}};
    total += tensor.bytes;
  }
  std::string header = entries.dump();
  header.resize(whole_parts(std::ssize(header), 8) * 8, ' ');

  std::ofstream stream(file, std::ios::binary);
  const auto write = [&](const void* data, uint64_t bytes) {
    if (stream.write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes)).flush()) return;
    throw Error("cannot write " + printable(to_utf8(file)) + ": " + std::generic_category().message(errno));
  };
  const uint64_t header_bytes = header.size();
  write(&header_bytes, sizeof header_bytes);
  write(header.data(), header_bytes);
  uint64_t done = 0;
  for (const PlainTensor& tensor : tensors) {
    std::vector<std::byte> values(tensor.bytes);
    if (tensor.bytes > 0) tensor.read(values.data(), values.size());
    write(values.data(), values.size());
    done += tensor.bytes;
    if (progress) progress("Saving", static_cast<int64_t>(done), static_cast<int64_t>(total));
  }
}

}  // namespace

std::string quantization_config(const QuantizedModel& model) {
  const SavedScheme scheme(model.matrices);
  const char* format = scheme.is_fp8 ? "float-quantized" : "pack-quantized";
  nlohmann::json weights = {{"type", scheme.is_fp8 ? "float" : "int"},
                            {"num_bits", scheme.bits},
                            {"symmetric", !scheme.has_zero_points},
                            {"strategy", scheme.has_short_groups ? "block" : "group"},
                            {"dynamic", false}};
  if (scheme.has_short_groups) {
    weights["block_structure"] = {1, scheme.group_size};
  } else {
    weights["group_size"] = scheme.group_size;
  }
  nlohmann::json config = {{"quant_method", "compressed-tensors"},
                           {"version", kLayoutVersion},
                           {"format", format},
                           {"quantization_status", "compressed"},
                           {"ignore", model.plain_modules}};
  config["config_groups"]["group_0"] = {{"targets", std::array{"Linear"}}, {"format", format}, {"weights", weights}};
  return config.dump();
}

void write_compressed_tensors(const QuantizedModel& model, const std::filesystem::path& file,
                              const StageProgress& progress) {
  const SavedScheme scheme(model.matrices);
  std::vector<PlainTensor> tensors = model.tensors;
  for (const CodedMatrix& matrix : model.matrices) add_tensors_of(matrix, scheme, model.dtype, tensors);
  write_safetensors(std::move(tensors), file, progress);
}

}  // namespace opsmith::engine
