#include "model/packed_matrix.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "model/messages.hpp"

namespace opsmith::model {
namespace {

using Shape = std::vector<int64_t>;

// One scale may have the shape [], [1] or [1, 1].
Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// Fills in a PackedMatrix for one scheme, or throws at the first tensor that does not fit it.
class Fitter {
 public:
  Fitter(const StoredTensors& tensors, const std::string& name, PackedMatrix& matrix)
      : tensors_(tensors), name_(name), matrix_(matrix), scheme_(matrix.scheme) {}

  void fit() {
    scheme_.is_column_major() ? fit_column_major() : fit_row_major();
    const char* indices = scheme_.is_column_major() ? "g_idx" : "weight_g_idx";
    if (has(indices) || (scheme_.needs_group_indices && matrix_.column_blocks() > 1)) {
      matrix_.group_indices = &take(indices, "I32", {matrix_.columns});
      read_input_order(*matrix_.group_indices);
    }
  }

 private:
  bool has(const std::string& suffix) const { return tensors_.contains(name_ + "." + suffix); }

  const StoredTensor& find(const std::string& suffix) const {
    if (has(suffix)) return tensors_.at(name_ + "." + suffix);
    codes_of(tensors_, name_)
        ->refuse("is there, but config.json calls for the tensor " + shown(name_ + "." + suffix) +
                 ", which no safetensors file has");
  }

  const StoredTensor& take(const std::string& suffix, const char* dtype, const Shape& shape) {
    const StoredTensor& tensor = find(suffix);
    if (tensor.dtype != dtype) tensor.refuse("is " + tensor.dtype + ", but config.json calls for " + dtype);
    tensor.require_shape(shape);
    return *matrix_.tensors.emplace_back(&tensor);
  }

  void take_scales(const std::string& suffix, const Shape& shape) {
    const StoredTensor& tensor = find(suffix);
    tensor.require_floats();
    if (squeezed(tensor.shape) != squeezed(shape)) tensor.require_shape(shape);
    matrix_.scales = matrix_.tensors.emplace_back(&tensor);
  }

  void fit_column_major() {
    const int64_t row_words = matrix_.words_of(matrix_.rows);
    matrix_.codes = &take("qweight", "I32",
                          scheme_.layout == Layout::kAwq ? Shape{matrix_.columns, row_words}
                                                         : Shape{matrix_.words_of(matrix_.columns), matrix_.rows});
    take_scales("scales", {matrix_.column_blocks(), matrix_.rows});
    matrix_.zero_points = &take("qzeros", "I32", {matrix_.column_blocks(), row_words});
  }

  void fit_row_major() {
    const Shape shape = {matrix_.rows, matrix_.columns};
    matrix_.codes = scheme_.layout == Layout::kWords
                        ? &take("weight_packed", "I32", {matrix_.rows, matrix_.words_of(matrix_.columns)})
                        : &take("weight", scheme_.is_fp8 ? "F8_E4M3" : "I8", shape);
    if (has("weight_shape")) {
      const StoredTensor& recorded = take("weight_shape", "I64", {2});
      const Shape sizes = recorded.values<int64_t>();
      if (sizes != shape) recorded.refuse("holds " + shown(sizes) + ", but config.json calls for " + shown(shape));
    }
    // Despite its name, it multiplies the codes.
    const bool is_inverse = scheme_.is_fp8 && has("weight_scale_inv");
    take_scales(is_inverse ? "weight_scale_inv" : "weight_scale", {matrix_.row_blocks(), matrix_.column_blocks()});
    if (scheme_.has_zero_points || has("weight_zero_point")) take_row_major_zero_points(find("weight_zero_point"));
  }

  void take_row_major_zero_points(const StoredTensor& tensor) {
    if (!scheme_.has_zero_points) {
      // Early versions of compressed-tensors saved them anyway.
      if (!tensor.is_all_zeros())
        tensor.refuse("is not all zeros, but config.json says that the weights are symmetric");
      matrix_.tensors.push_back(&tensor);
    } else if (scheme_.layout == Layout::kWords && tensor.dtype != "I8") {
      matrix_.zero_points =
          &take("weight_zero_point", "I32", {matrix_.words_of(matrix_.row_blocks()), matrix_.column_blocks()});
    } else {
      matrix_.zero_points = &take("weight_zero_point", "I8", matrix_.scales->shape);
    }
  }

  void read_input_order(const StoredTensor& tensor) {
    const std::vector<int32_t> groups = tensor.values<int32_t>();
    // compressed-tensors' way to say that there is none.
    if (!scheme_.is_column_major() && std::ranges::count(groups, -1) == matrix_.columns) return;
    std::vector<int32_t> order(groups.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int32_t input) { return std::pair(groups[input], input); });
    for (int64_t place = 0; place < matrix_.columns; ++place) {
      if (groups[order[place]] == place / scheme_.block_columns) continue;
      tensor.refuse("does not share the inputs out among " + std::to_string(matrix_.column_blocks()) + " groups of " +
                    std::to_string(std::min(scheme_.block_columns, matrix_.columns)) + ", as config.json calls for");
    }
    if (!std::ranges::is_sorted(order)) matrix_.input_order = std::move(order);
  }

  const StoredTensors& tensors_;
  const std::string& name_;
  PackedMatrix& matrix_;
  const Scheme& scheme_;
};

bool decode_alike(const PackedMatrix& one, const PackedMatrix& other) {
  const auto meaning = [](const PackedMatrix& matrix) {
    return std::tuple(matrix.scheme.bits, std::min(matrix.scheme.block_rows, matrix.rows),
                      std::min(matrix.scheme.block_columns, matrix.columns));
  };
  return meaning(one) == meaning(other);
}

}  // namespace

const char* PackedMatrix::format() const {
  if (scheme.is_fp8) return "fp8_e4m3";
  if (scheme.bits == 4) return scheme.has_zero_points ? "int4_zero_point" : "int4";
  return scheme.has_zero_points ? "int8_zero_point" : "int8";
}

int64_t PackedMatrix::group_size() const { return std::gcd(scheme.block_columns, int64_t{128}); }

const StoredTensor* codes_of(const StoredTensors& tensors, const std::string& name) {
  for (const char* suffix : {".qweight", ".weight_packed", ".weight"}) {
    const auto found = tensors.find(name + suffix);
    if (found != tensors.end() && !found->second.float_type()) return &found->second;
  }
  return nullptr;
}

PackedMatrix find_packed_matrix(const StoredTensors& tensors, const std::vector<Scheme>& schemes,
                                const std::string& name, int64_t rows, int64_t columns) {
  std::optional<PackedMatrix> found;
  std::pair<size_t, std::string> nearest_miss;
  for (const Scheme& scheme : schemes) {
    PackedMatrix matrix;
    matrix.scheme = scheme;
    matrix.rows = rows;
    matrix.columns = columns;
    try {
      Fitter(tensors, name, matrix).fit();
    } catch (const Error& error) {
      if (matrix.tensors.size() >= nearest_miss.first) nearest_miss = {matrix.tensors.size() + 1, error.what()};
      continue;
    }
    if (found && !decode_alike(*found, matrix)) matrix.scales->refuse("fits two of the schemes in config.json");
    if (!found) found = std::move(matrix);
  }
  if (!found) throw Error(nearest_miss.second);
  return std::move(*found);
}

}  // namespace opsmith::model
