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
