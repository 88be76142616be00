#include "inference_reference.hpp"

#include <bit>
#include <span>

namespace opsmith::kernels {
namespace {

Values product_of(const Values& weights, const Values& biases, const Values& x) {
  const size_t columns = weights.size() / biases.size();
  Values out;
  for (size_t start = 0; start < x.size(); start += columns) {
    for (size_t row = 0; row < biases.size(); ++row) {
      double& sum = out.emplace_back(biases[row]);
      for (size_t column = 0; column < columns; ++column) sum += weights[row * columns + column] * x[start + column];
    }
  }
  return out;
}

double value_of(const Coding& coding, uint32_t code) {
  return coding.format.exponent_bits > 0 ? coding.format.value_of(code) : with_sign(code, coding.bits);
}

double largest_of(const Coding& coding) { return value_of(coding, (1U << (coding.bits - 1)) - 1); }

// No byte is E4M3's NaN.
Values random_bytes(int64_t count, uint32_t seed) {
  Values bytes = Array::random(Type::kUint8, {count}, seed, 0, 256).values();
  for (double& byte : bytes) byte -= std::fmod(byte, 128) == 127 ? 1 : 0;
  return bytes;
}

// A view of an array, whose rows are cut into a part for each expert.
class ByExpert {
 public:
  ByExpert(const Array& array, int64_t experts) : tensor_(*array.tensor()) {
    shape_.assign(tensor_.shape, tensor_.shape + tensor_.ndim);
    strides_.assign(tensor_.strides, tensor_.strides + tensor_.ndim);
    shape_[0] /= experts;
    strides_.insert(strides_.begin(), shape_[0] * strides_[0]);
    shape_.insert(shape_.begin(), experts);
    tensor_.shape = shape_.data();
    tensor_.strides = strides_.data();
    ++tensor_.ndim;
  }

  OpsmithValue value() const { return {OPSMITH_TENSOR, 0, {.tensor = &tensor_}}; }

 private:
  OpsmithTensor tensor_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
};

}  // namespace

Values plus(Values one, const Values& other) {
  for (size_t at = 0; at < one.size(); ++at) one[at] += other[at];
  return one;
}

Values Affine::times(const Values& x) const { return product_of(weight.values(), bias.values(), x); }

OpsmithValue Affine::as_experts(BundledOp& op, int64_t experts) const {
  return op.call("expert_matrices", ByExpert(weight, experts).value(), ByExpert(bias, experts).value());
}

Values Affine::rms_normalize(Values x) const {
  const Values weights = weight.values();
  for (size_t start = 0; start < x.size(); start += weights.size()) {
    const std::span row(&x[start], weights.size());
    double mean_square = 0;
    for (const double value : row) mean_square += value * value / static_cast<double>(row.size());
    for (size_t at = 0; at < row.size(); ++at) row[at] *= weights[at] / std::sqrt(mean_square + kEpsilon);
  }
  return x;
}

Values Affine::normalize(Values x) const {
  const Values biases = bias.values();
  for (size_t start = 0; start < x.size(); start += biases.size()) {
    const std::span row(&x[start], biases.size());
    double mean = 0;
    for (const double value : row) mean += value / static_cast<double>(row.size());
    for (double& value : row) value -= mean;
  }
  x = rms_normalize(x);
  for (size_t at = 0; at < x.size(); ++at) x[at] += biases[at % biases.size()];
  return x;
}

CodedMatrix::CodedMatrix(const Coding& coding, int64_t rows, int64_t columns, uint32_t seed, double reach)
    : coding_(coding),
      columns_(columns),
      bias_(Array::random(Type::kBfloat16, {rows}, seed + 100)),
      codes_(Type::kUint8, {rows, (columns * coding.bits + 7) / 8}, random_bytes(rows * columns, seed)),
      scales_(Array::random(Type::kFloat32, {rows, (columns + coding.group_columns - 1) / coding.group_columns},
                            seed + 200, reach / 4 / largest_of(coding), reach / largest_of(coding))) {}

OpsmithValue CodedMatrix::handle(BundledOp& op) const {
  return op.call("quantized_matrix", coding_.name, codes_, scales_, columns_, bias_);
}

OpsmithValue CodedMatrix::as_experts(BundledOp& op, int64_t experts) const {
  return op.call("quantized_expert_matrices", coding_.name, ByExpert(codes_, experts).value(),
                 ByExpert(scales_, experts).value(), columns_, ByExpert(bias_, experts).value());
}

Values CodedMatrix::times(const Values& x) const {
  const Values bytes = codes_.values();
  const Values scales = scales_.values();
  const Values biases = bias_.values();
  const size_t rows = biases.size();
  Values weights;
  for (size_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns_; ++column) {
      const uint32_t code = bits_at(bytes, row * (bytes.size() / rows) * 8 + column * coding_.bits, coding_.bits);
      const auto word = std::bit_cast<uint32_t>(
          static_cast<float>(scales[row * (scales.size() / rows) + column / coding_.group_columns]));
      const uint32_t zero = coding_.has_zero_points ? word % (1U << coding_.bits) : 0;
      weights.push_back((value_of(coding_, code) - value_of(coding_, zero)) * std::bit_cast<float>(word - zero));
    }
  }
  return product_of(weights, biases, x);
}

Values attend(const Attending& shape, const Values& queries, const Values& cache) {
  const size_t size = shape.size;
  const size_t tokens = queries.size() / shape.heads / size;
  Values out(queries.size());
  for (size_t start = 0; start < out.size(); start += size) {
    const size_t token = start / size / shape.heads;
    const size_t key_head = start / size % shape.heads / (shape.heads / shape.key_heads);
    double total = 0;
    for (size_t key = 0; key <= token; ++key) {
      if (shape.window > 0 && token - key >= shape.window) continue;
      const size_t place = (key_head * tokens + key) * size;
      double score = 0;
      for (size_t at = 0; at < size; ++at) score += queries[start + at] * cache[place + at];
      const double weight = std::exp(score * shape.scale);
      total += weight;
      for (size_t at = 0; at < size; ++at) out[start + at] += weight * cache[cache.size() / 2 + place + at];
    }
    for (size_t at = 0; at < size; ++at) out[start + at] /= total;
  }
  return out;
}

Values as_cache(const Attending& shape, const Values& keys, const Values& values) {
  Values cache;
  for (const Values* half : {&keys, &values}) {
    for (size_t head = 0; head < shape.key_heads; ++head) {
      for (size_t at = 0; at < half->size(); ++at) {
        if (at / shape.size % shape.key_heads == head) cache.push_back((*half)[at]);
      }
    }
  }
  return cache;
}

}  // namespace opsmith::kernels
