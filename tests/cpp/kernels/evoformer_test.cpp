#include <numeric>

#include "bundled_op.hpp"

namespace opsmith::kernels {
namespace {

constexpr int64_t kMsaRows = 2;
constexpr int64_t kAttentionHeads = 2;

// The inputs, or their gradients.
struct Five {
  Values q, k, v, mask, pair;
};

// Adds one query's share to the output and the gradients.
void attend(const Five& x, const Values& d_out, size_t size, size_t row, size_t head, size_t query, Values& out,
            Five& d) {
  const size_t length = x.mask.size() / kMsaRows;
  const auto start_of = [&](size_t position) { return ((row * length + position) * kAttentionHeads + head) * size; };
  const size_t mine = start_of(query);
  const size_t pairs = (head * length + query) * length;
  const double scale = 1 / std::sqrt(size);
  Values weights(length);
  Values d_weights(length);
  for (size_t key = 0; key < length; ++key) {
    const double product = std::inner_product(&x.q[mine], x.q.data() + mine + size, &x.k[start_of(key)], 0.0);
    weights[key] = std::exp(product * scale + x.mask[row * length + key] + x.pair[pairs + key]);
    d_weights[key] = std::inner_product(&d_out[mine], d_out.data() + mine + size, &x.v[start_of(key)], 0.0);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  const double delta = std::inner_product(weights.begin(), weights.end(), d_weights.begin(), 0.0) / total;
  for (size_t key = 0; key < length; ++key) {
    const double weight = weights[key] / total;
    const double d_score = weight * (d_weights[key] - delta);
    d.mask[row * length + key] += d_score;
    d.pair[pairs + key] += d_score;
    for (size_t at = 0, theirs = start_of(key); at < size; ++at) {
      out[mine + at] += weight * x.v[theirs + at];
      d.v[theirs + at] += weight * d_out[mine + at];
      d.q[mine + at] += d_score * scale * x.k[theirs + at];
      d.k[theirs + at] += d_score * scale * x.q[mine + at];
    }
  }
}

void check_attention(BundledOp& op, Type type, int64_t length, int64_t size) {
  const std::vector<int64_t> shapes[] = {{1, kMsaRows, length, kAttentionHeads, size},
                                         {1, kMsaRows, 1, 1, length},
                                         {1, 1, kAttentionHeads, length, length}};
  const auto& [of_heads, of_mask, of_pair] = shapes;
  const Array q = Array::random(type, of_heads, 1);
  const Array k = Array::random(type, of_heads, 2);
  const Array v = Array::random(type, of_heads, 3);
  const Array d_out = Array::random(type, of_heads, 4);
  const Array mask = Array::random(type, of_mask, 5);
  const Array pair = Array::random(type, of_pair, 6);
  const Array found[] = {{type, of_heads}, {type, of_heads}, {type, of_heads},
                         {type, of_heads}, {type, of_mask},  {type, of_pair}};
  const auto& [out, dq, dk, dv, d_mask, d_pair] = found;

  const Five inputs{q.values(), k.values(), v.values(), mask.values(), pair.values()};
  const Values incoming = d_out.values();
  Values expected_out = out.values();
  Five d{dq.values(), dk.values(), dv.values(), d_mask.values(), d_pair.values()};
  for (int64_t index = 0; index < kMsaRows * kAttentionHeads * length; ++index)
    attend(inputs, incoming, size, index % kMsaRows, index / kMsaRows % kAttentionHeads,
           index / kMsaRows / kAttentionHeads, expected_out, d);

  const List biases{argument(mask), argument(pair)};
  const List d_biases{argument(d_mask), argument(d_pair)};
  const Array statistics(Type::kFloat32, {1, kMsaRows, kAttentionHeads, length, 2});
  op.call("forward", q, k, v, biases, out, statistics,
          Array(Type::kUint8, {op.call("forward_workspace", q, k, v, biases).as.integer}));
  op.call("backward", d_out, q, k, v, biases, out, statistics, dq, dk, dv, d_biases,
          Array(Type::kUint8, {op.call("backward_workspace", q, k, v, biases, d_biases).as.integer}));
  const Values expected[] = {expected_out, d.q, d.k, d.v, d.mask, d.pair};
  for (int index = 0; index < 6; ++index)
    EXPECT_TRUE(is_close(found[index], expected[index], 1e-5)) << "result " << index;
}

TEST_P(Kernels, EvoformerAttentionAndItsGradients) {
  BundledOp op("evoformer_attn", GetParam());
  for (const Type type : kFloatTypes) {
    for (const auto& [length, size] : {std::pair{1, 2}, {7, 35}, {33, 8}, {67, 3}}) {
      SCOPED_TRACE(testing::Message() << "type " << static_cast<int>(type) << ", L " << length << ", D " << size);
      check_attention(op, type, length, size);
    }
  }
}

}  // namespace
}  // namespace opsmith::kernels
