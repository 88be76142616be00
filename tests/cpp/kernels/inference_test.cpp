#include <numbers>
#include <span>
#include <utility>

#include "bundled_op.hpp"

namespace opsmith::kernels {
namespace {

constexpr double kEpsilon = 1e-2;

// A weight and a bias, as a product or as a norm.
struct Affine {
  Affine(Type type, std::vector<int64_t> shape, uint32_t seed, double reach)
      : bias(Array::random(type, {shape[0]}, seed + 100)),
        weight(Array::random(type, std::move(shape), seed, -reach, reach)) {}

  Values times(const Values& x) const {
    const Values weights = weight.values();
    const Values biases = bias.values();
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

  Values normalize(Values x) const {
    const Values weights = weight.values();
    const Values biases = bias.values();
    const auto width = static_cast<double>(weights.size());
    for (size_t start = 0; start < x.size(); start += weights.size()) {
      const std::span row(&x[start], weights.size());
      double mean = 0;
      double variance = 0;
      for (const double value : row) mean += value / width;
      for (const double value : row) variance += (value - mean) * (value - mean) / width;
      for (size_t at = 0; at < row.size(); ++at)
        row[at] = (row[at] - mean) / std::sqrt(variance + kEpsilon) * weights[at] + biases[at];
    }
    return x;
  }

  Array bias;
  Array weight;
};

Values plus(Values one, const Values& other) {
  for (size_t at = 0; at < one.size(); ++at) one[at] += other[at];
  return one;
}

TEST_P(Kernels, ProductsMatch) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : kFloatTypes) {
    for (const int64_t columns : kLengths) {
      const int64_t tokens = 1 + columns % 13;
      const Affine layer(type, {7, columns}, 1, 1);
      const Array x = Array::random(Type::kFloat32, {tokens, columns}, 2);
      const Array out(Type::kFloat32, {tokens, 7});
      op.call("linear", x, layer.weight, layer.bias, out);
      EXPECT_TRUE(is_close(out, layer.times(x.values()), 5e-5)) << name_of(type) << " " << columns;
    }
  }
}

TEST_P(Kernels, NormsMatch) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : kFloatTypes) {
    for (const int64_t width : kLengths) {
      const Affine norm(type, {width}, 1, 1);
      const Array residual = Array::random(Type::kFloat32, {2, width}, 2);
      const Array delta = Array::random(type, {2, width}, 3);
      const Array out(type, {2, width});
      const Values sum = plus(residual.values(), delta.values());
      op.call("add_norm", op.call("layer_norm", norm.weight, norm.bias, kEpsilon), residual, delta, out);
      EXPECT_TRUE(is_close(residual, sum, 0));
      EXPECT_TRUE(is_close(out, norm.normalize(sum), 1e-5));
    }
  }
}

TEST_P(Kernels, NarrowingRoundsToNearestAndSaysSo) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : {Type::kFloat16, Type::kBfloat16}) {
    for (const int64_t length : kLengths) {
      // Small enough to reach float16's subnormals.
      const Array wide = Array::random(Type::kFloat32, {length}, 1, -3e-4, 3e-4);
      const Array copy(type, {length});
      const Array inexact(Type::kInt32, {});
      op.call("narrow", wide, copy, inexact);
      EXPECT_EQ(copy.values(), Array(type, {length}, wide.values()).values());
      EXPECT_EQ(inexact.values()[0], 1);
    }
  }
}

// Causal attention. A token's row of `qkv` holds all its queries, then its keys, then its values.
Values attend(const Values& qkv, size_t width, size_t head_size, double scale) {
  Values out(qkv.size() / 3);
  for (size_t start = 0; start < out.size(); start += head_size) {
    const size_t token = start / width;
    const auto head_of = [&](size_t row, size_t part) { return &qkv[(row * 3 + part) * width + start % width]; };
    double total = 0;
    for (size_t key = 0; key <= token; ++key) {
      double score = 0;
      for (size_t at = 0; at < head_size; ++at) score += head_of(token, 0)[at] * head_of(key, 1)[at];
      const double weight = std::exp(score * scale);
      total += weight;
      for (size_t at = 0; at < head_size; ++at) out[start + at] += weight * head_of(key, 2)[at];
    }
    for (size_t at = 0; at < head_size; ++at) out[start + at] /= total;
  }
  return out;
}

// All but the last token go in one step, and the last then reads them from the cache.
void check_block(BundledOp& op, Type type, int64_t head_size, int64_t tokens) {
  constexpr int64_t kHeads = 2;
  constexpr int64_t kInner = 19;
  constexpr double kScale = 0.25;
  const int64_t width = kHeads * head_size;
  const Affine norm(type, {width}, 1, 1);
  const Affine qkv(type, {3 * width, width}, 2, 0.25);
  const Affine output(type, {width, width}, 3, 0.25);
  const Affine up(type, {kInner, width}, 4, 0.25);
  const Affine down(type, {width, kInner}, 5, 0.25);
  const Values x = Array::random(Type::kFloat32, {tokens, width}, 6).values();

  const OpsmithValue layer_norm = op.call("layer_norm", norm.weight, norm.bias, kEpsilon);
  const List attentions = {
      op.call("attention_layer", layer_norm, qkv.weight, qkv.bias, output.weight, output.bias, kHeads, kScale)};
  const List mlps = {op.call("mlp_layer", layer_norm, up.weight, up.bias, down.weight, down.bias, "gelu")};
  const OpsmithValue stack = op.call("stack", attentions, mlps, layer_norm);
  const Array workspace(Type::kFloat32, {op.call("workspace_size", stack, tokens).as.integer});
  const Array cache(type, {1, 2, 1, kHeads, tokens, head_size});
  const Array earlier(Type::kFloat32, {1, tokens - 1, width});
  const Array last(Type::kFloat32, {1, 1, width});
  op.call("step", stack, Array(Type::kFloat32, {1, tokens - 1, width}, x), cache, 0, nullptr, workspace, earlier,
          nullptr);
  op.call("step", stack, Array(Type::kFloat32, {1, 1, width}, Values(x.end() - width, x.end())), cache, tokens - 1,
          nullptr, workspace, last, nullptr);

  // A key that is nearly a tie may be rounded either way, so the cache is checked first, and then taken as it is.
  Values projected = qkv.times(norm.normalize(x));
  const Values cached = cache.values();
  Values unrounded;
  for (int64_t at = 0; at < 2 * tokens * width; ++at) {
    const int64_t column = width + at / (tokens * head_size) * head_size + at % head_size;
    unrounded.push_back(std::exchange(projected[at / head_size % tokens * 3 * width + column], cached[at]));
  }
  EXPECT_TRUE(is_close(cache, unrounded, 1e-5));
  const Values middle = plus(x, output.times(attend(projected, width, head_size, kScale)));
  Values inner = up.times(norm.normalize(middle));
  for (double& value : inner) value *= (1 + std::erf(value / std::numbers::sqrt2)) / 2;
  const Values expected = norm.normalize(plus(middle, down.times(inner)));
  EXPECT_TRUE(is_close(earlier, Values(expected.begin(), expected.end() - width), 2e-5));
  EXPECT_TRUE(is_close(last, Values(expected.end() - width, expected.end()), 2e-5));
}

TEST_P(Kernels, ABlockMatchesWithAndWithoutACache) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : kFloatTypes) {
    // Between them: more keys than one chunk of the softmax, and heads of whole vectors and a tail.
    for (const auto& [head_size, tokens] : {std::pair(3, 70), std::pair(21, 5), std::pair(69, 2)}) {
      SCOPED_TRACE(std::string(name_of(type)) + " heads of " + std::to_string(head_size));
      check_block(op, type, head_size, tokens);
    }
  }
}

}  // namespace
}  // namespace opsmith::kernels
