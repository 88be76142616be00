#include "inference_reference.hpp"

namespace opsmith::kernels {
namespace {

TEST_P(Kernels, ProductsMatch) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : kFloatTypes) {
    for (const int64_t columns : kLengths) {
      const int64_t tokens = 1 + columns % 13;
      const Affine layer(type, {7, columns}, 1, 1);
      const Array x = Array::random(Type::kFloat32, {tokens, columns}, 2);
      const Array out(Type::kFloat32, {tokens, 7});
      op.call("multiply", x, op.call("matrix", layer.weight, layer.bias), out);
      EXPECT_TRUE(is_close(out, layer.times(x.values()), 5e-5)) << name_of(type) << " " << columns;
    }
  }
}

TEST_P(Kernels, ColumnMajorProductsMatch) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : kFloatTypes) {
    for (const int64_t rows : kLengths) {
      // One token over 203 columns takes two splits.
      const int64_t columns = rows < 100 ? 203 : 11;
      const int64_t tokens = rows % 2 == 1 && rows < 100 ? 1 : 1 + rows % 13;
      const Affine layer(type, {rows, columns}, 1, 1);
      const Values by_rows = layer.weight.values();
      Values by_columns(by_rows.size());
      for (int64_t at = 0; at < rows * columns; ++at) by_columns[at % columns * rows + at / columns] = by_rows[at];
      const Array stored(type, {columns, rows}, by_columns);
      int64_t shape[] = {rows, columns};
      int64_t strides[] = {1, rows};
      OpsmithTensor transposed = *stored.tensor();
      transposed.shape = shape;
      transposed.strides = strides;
      const OpsmithValue weight{OPSMITH_TENSOR, 0, {.tensor = &transposed}};
      const Array x = Array::random(Type::kFloat32, {tokens, columns}, 2);
      const Array out(Type::kFloat32, {tokens, rows});
      op.call("multiply", x, op.call("matrix", weight, layer.bias), out);
      EXPECT_TRUE(is_close(out, layer.times(x.values()), 5e-5)) << name_of(type) << " " << rows;
    }
  }
}

// Inputs that integer kernels round to themselves: in every 32 columns, whole multiples of the first one over 127.
// Every third 64 columns have an outlier instead, beside multiples of what the refinement's scale will be.
Array lossless_inputs(int64_t tokens, int64_t columns) {
  Values values = Array::random(Type::kFloat32, {tokens, columns}, 2, -127, 127).values();
  for (int64_t at = 0; at < tokens * columns; ++at) {
    const int64_t column = at % columns;
    const bool has_outlier = (at / columns + column / 64) % 3 == 0 && column / 64 < columns / 64;
    const double code = column % 32 < 2 ? 127 : std::nearbyint(values[at]);
    values[at] = code / 128 / (has_outlier && column % 32 > 0 ? 256 : 1);
  }
  return {Type::kFloat32, {tokens, columns}, values};
}

TEST_P(Kernels, CodedProductsMatch) {
  BundledOp op("transformer_inference", GetParam());
  for (const Coding& coding : kCodings) {
    for (const int64_t columns : kLengths) {
      const CodedMatrix matrix(coding, 13, columns, 1, 1);
      for (const int64_t tokens : {1 + columns % 2, 9 + columns % 13}) {
        const Array x = lossless_inputs(tokens, columns);
        const Array out(Type::kFloat32, {tokens, 13});
        op.call("multiply", x, matrix.handle(op), out);
        EXPECT_TRUE(is_close(out, matrix.times(x.values()), 5e-5)) << coding.name << " " << tokens << "x" << columns;
      }
    }
  }
}

constexpr int64_t kExperts = 4;
constexpr int64_t kExpertRows = 13;

// All 15 tokens give 3/4 of their weight to expert 3, which takes them as a GEMM. The rest goes to expert 0 from the
// first token and to expert 2 from the others, and expert 1 gets none.
template <class Matrix>
testing::AssertionResult mixes_experts(BundledOp& op, const Matrix& matrix, int64_t columns) {
  constexpr int64_t kTokens = 15;
  const Array x = lossless_inputs(kTokens, columns);
  const Values by_all = matrix.times(x.values());
  Values logits(kTokens * kExperts, -1);
  Values expected;
  for (int64_t token = 0; token < kTokens; ++token) {
    const int64_t best = token * kExperts + 3;
    const int64_t second = token * kExperts + (token == 0 ? 0 : 2);
    logits[best] = std::log(3);
    logits[second] = 0;
    for (int64_t row = 0; row < kExpertRows; ++row)
      expected.push_back(0.75 * by_all[best * kExpertRows + row] + 0.25 * by_all[second * kExpertRows + row]);
  }
  const Array weights(Type::kFloat32, {kTokens, 2});
  const Array slots(Type::kInt32, {kTokens, 2});
  const Array slot_tokens(Type::kInt32, {2 * kTokens});
  const Array ends(Type::kInt64, {kExperts});
  const Array rows(Type::kFloat32, {2 * kTokens, kExpertRows});
  const Array out(Type::kFloat32, {kTokens, kExpertRows});
  const Array workspace(Type::kFloat32, {4});
  op.call("route", Array(Type::kFloat32, {kTokens, kExperts}, logits), true, weights, slots, slot_tokens, ends,
          workspace);
  op.call("grouped_gemm", x, List{}, List{matrix.as_experts(op, kExperts)}, "identity", slot_tokens, ends, rows,
          workspace);
  op.call("weighted_sum", rows, weights, slots, nullptr, nullptr, nullptr, out);
  return is_close(out, expected, 5e-5);
}

TEST_P(Kernels, MixturesOfExpertsMatch) {
  BundledOp op("transformer_inference", GetParam());
  constexpr int64_t kRows = kExperts * kExpertRows;
  for (const int64_t columns : {7, 130}) {
    for (const Type type : kFloatTypes)
      EXPECT_TRUE(mixes_experts(op, Affine(type, {kRows, columns}, 1, 1), columns)) << name_of(type) << " " << columns;
    for (const Coding& coding : kCodings)
      EXPECT_TRUE(mixes_experts(op, CodedMatrix(coding, kRows, columns, 1, 1), columns))
          << coding.name << " " << columns;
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
      op.call("add_norm", op.call("rms_norm", norm.weight, kEpsilon), residual, nullptr, out);
      EXPECT_TRUE(is_close(out, norm.rms_normalize(sum), 1e-5));
    }
  }
}

TEST_P(Kernels, OutputsAreRoundedToNearest) {
  BundledOp op("transformer_inference", GetParam());
  for (const Type type : {Type::kFloat16, Type::kBfloat16}) {
    for (const int64_t length : kLengths) {
      // Small enough to reach float16's subnormals.
      const Array wide = Array::random(Type::kFloat32, {length, 1}, 1, -3e-4, 3e-4);
      const Array out(type, {1, length});
      op.call("multiply", Array(Type::kFloat32, {1, 1}, Values(1, 1)), op.call("matrix", wide, nullptr), out);
      EXPECT_EQ(out.values(), Array(type, {length}, wide.values()).values());
    }
  }
}

}  // namespace
}  // namespace opsmith::kernels
