#include <numbers>
#include <numeric>

#include "inference_reference.hpp"

namespace opsmith::kernels {
namespace {

// Of each row of `width`, the `count` columns from `first` on.
Values columns_of(const Values& rows, size_t width, size_t first, size_t count) {
  Values out;
  for (size_t at = 0; at < rows.size(); ++at) {
    if (at % width >= first && at % width < first + count) out.push_back(rows[at]);
  }
  return out;
}

// All but the last token go in one step, and the last then reads them from the cache.
struct TwoSteps {
  TwoSteps(int64_t tokens, int64_t width)
      : past(tokens - 1),
        x(Array::random(Type::kFloat32, {tokens, width}, 6).values()),
        earlier_x(Type::kFloat32, {1, past, width}, x),
        last_x(Type::kFloat32, {1, 1, width}, Values(x.end() - width, x.end())),
        earlier(Type::kFloat32, {1, past, width}),
        last(Type::kFloat32, {1, 1, width}) {}

  void expect(const Values& expected) const {
    const auto split = expected.end() - std::ssize(last.values());
    EXPECT_TRUE(is_close(earlier, Values(expected.begin(), split), 2e-5));
    EXPECT_TRUE(is_close(last, Values(split, expected.end()), 2e-5));
  }

  int64_t past;
  Values x;
  Array earlier_x;
  Array last_x;
  Array earlier;
  Array last;
};

void check_gpt2_block(BundledOp& op, Type type, int64_t head_size, int64_t tokens) {
  constexpr int64_t kHeads = 2;
  constexpr int64_t kInner = 19;
  const Attending shape{kHeads, kHeads, static_cast<size_t>(head_size), 0.25, 0};
  const int64_t width = kHeads * head_size;
  const Affine norm(type, {width}, 1, 1);
  const Affine qkv(type, {3 * width, width}, 2, 0.25);
  const Affine output(type, {width, width}, 3, 0.25);
  const Affine up(type, {kInner, width}, 4, 0.25);
  const Affine down(type, {width, kInner}, 5, 0.25);
  const TwoSteps steps(tokens, width);

  const OpsmithValue layer_norm = op.call("layer_norm", norm.weight, norm.bias, kEpsilon);
  const auto matrix = [&](const Affine& layer) { return op.call("matrix", layer.weight, layer.bias); };
  const List attentions = {
      op.call("attention_of", layer_norm, List{matrix(qkv)}, matrix(output), List{}, kHeads, kHeads, shape.scale, 0)};
  const List mlps = {op.call("mlp_of", layer_norm, List{matrix(up)}, matrix(down), "gelu")};
  const OpsmithValue stack = op.call("stack", attentions, mlps, layer_norm);
  const Array workspace(Type::kFloat32, {op.call("workspace_size", stack, tokens).as.integer});
  const Array cache(type, {1, 2, 1, kHeads, tokens, head_size});
  op.call("step", stack, steps.earlier_x, cache, 0, nullptr, workspace, steps.earlier, nullptr);
  op.call("step", stack, steps.last_x, cache, steps.past, nullptr, workspace, steps.last, nullptr);

  // A key that is nearly a tie may be rounded either way, so the cache is checked first, and then taken as it is.
  const Values projected = qkv.times(norm.normalize(steps.x));
  const auto third = [&](int64_t part) { return columns_of(projected, 3 * width, part * width, width); };
  EXPECT_TRUE(is_close(cache, as_cache(shape, third(1), third(2)), 1e-5));
  const Values middle = plus(steps.x, output.times(attend(shape, third(0), cache.values())));
  Values inner = up.times(norm.normalize(middle));
  for (double& value : inner) value *= (1 + std::erf(value / std::numbers::sqrt2)) / 2;
  steps.expect(norm.normalize(plus(middle, down.times(inner))));
}

TEST_P(Kernels, AGpt2BlockMatchesWithAndWithoutACache) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : kFloatTypes) {
    // Between them: more keys than one chunk of the softmax, and heads of whole vectors and a tail.
    for (const auto& [head_size, tokens] : {std::pair(3, 70), std::pair(21, 5), std::pair(69, 2)}) {
      SCOPED_TRACE(std::string(name_of(type)) + " heads of " + std::to_string(head_size));
      check_gpt2_block(op, type, head_size, tokens);
    }
  }
}

// Each token has `heads` heads, and its position is its index.
Values turned(Values x, size_t heads, const Values& frequencies) {
  const size_t half = frequencies.size();
  for (size_t head = 0; head < x.size() / (2 * half); ++head) {
    const size_t position = head / heads;
    for (size_t pair = 0; pair < half; ++pair) {
      const double angle = static_cast<float>(static_cast<double>(position) * frequencies[pair]);
      double& first = x[head * 2 * half + pair];
      double& second = x[head * 2 * half + half + pair];
      const double before = std::exchange(first, first * std::cos(angle) - second * std::sin(angle));
      second = second * std::cos(angle) + before * std::sin(angle);
    }
  }
  return x;
}

void check_llama_block(BundledOp& op, const Coding& coding, Type type, const Attending& shape, int64_t tokens) {
  constexpr int64_t kWidth = 34;
  constexpr int64_t kInner = 37;
  const auto heads = static_cast<int64_t>(shape.heads);
  const auto key_heads = static_cast<int64_t>(shape.key_heads);
  const auto size = static_cast<int64_t>(shape.size);
  const Affine norm(type, {kWidth}, 1, 1);
  const Affine query_norm(type, {size}, 2, 1);
  const Affine key_norm(type, {size}, 3, 1);
  const CodedMatrix query(coding, heads * size, kWidth, 4, 0.5);
  const CodedMatrix key(coding, key_heads * size, kWidth, 5, 0.5);
  const CodedMatrix value(coding, key_heads * size, kWidth, 6, 0.5);
  const Affine output(type, {kWidth, heads * size}, 7, 0.25);
  const CodedMatrix gate(coding, kInner, kWidth, 8, 0.5);
  const CodedMatrix up(coding, kInner, kWidth, 9, 0.5);
  const CodedMatrix down(coding, kWidth, kInner, 10, 0.5);
  const Array frequencies = Array::random(Type::kFloat32, {size / 2}, 11, 0, 1);
  const TwoSteps steps(tokens, kWidth);

  const auto handle_of = [&](const Affine& each) { return op.call("rms_norm", each.weight, kEpsilon); };
  const List attentions = {
      op.call("attention_of", handle_of(norm), List{query.handle(op), key.handle(op), value.handle(op)},
              op.call("matrix", output.weight, output.bias), List{handle_of(query_norm), handle_of(key_norm)}, heads,
              key_heads, shape.scale, static_cast<int64_t>(shape.window))};
  const List mlps = {op.call("mlp_of", handle_of(norm), List{gate.handle(op), up.handle(op)}, down.handle(op), "silu")};
  const OpsmithValue stack = op.call("stack", attentions, mlps, handle_of(norm));
  const Array workspace(Type::kFloat32, {op.call("workspace_size", stack, tokens).as.integer});
  const Array cache(type, {1, 2, 1, key_heads, tokens, size});
  const auto step = [&](const Array& x, int64_t past, int64_t count, const Array& out) {
    Values positions(count);
    std::iota(positions.begin(), positions.end(), static_cast<double>(past));
    op.call("rotary_step", stack, x, Array(Type::kInt64, {1, count}, positions), frequencies, 1.0, cache, past, nullptr,
            workspace, out, nullptr);
  };
  step(steps.earlier_x, 0, steps.past, steps.earlier);
  step(steps.last_x, steps.past, 1, steps.last);

  Values normed = norm.rms_normalize(steps.x);
  const Values queries = turned(query_norm.rms_normalize(query.times(normed)), shape.heads, frequencies.values());
  const Values keys = turned(key_norm.rms_normalize(key.times(normed)), shape.key_heads, frequencies.values());
  EXPECT_TRUE(is_close(cache, as_cache(shape, keys, value.times(normed)), 1e-5));
  const Values middle = plus(steps.x, output.times(attend(shape, queries, cache.values())));
  normed = norm.rms_normalize(middle);
  const Values gates = gate.times(normed);
  Values inner = up.times(normed);
  for (size_t at = 0; at < inner.size(); ++at) inner[at] *= gates[at] / (1 + std::exp(-gates[at]));
  steps.expect(norm.rms_normalize(plus(middle, down.times(inner))));
}

TEST_P(Kernels, ALlamaBlockMatchesWithAndWithoutACache) {
  BundledOp op("transformer_inference", GetParam());
  // The first has enough keys to be cut into spans, and the last more heads in a group than are taken at once.
  check_llama_block(op, kCodings[2], Type::kBfloat16, {2, 1, 4, 0.5, 130}, 135);
  check_llama_block(op, kCodings[3], Type::kFloat16, {6, 2, 18, 0.25, 3}, 7);
  check_llama_block(op, kCodings[2], Type::kFloat32, {2, 1, 82, 0.25, 0}, 6);
  check_llama_block(op, kCodings[3], Type::kBfloat16, {9, 1, 16, 0.25, 0}, 3);
}

}  // namespace
}  // namespace opsmith::kernels
