// Rounding that keeps a matrix's outputs close on sample inputs, after GPTQ (Frantar et al., 2022).
//
// For inputs X, a row's rounding errors e cost |X e|^2 = e' H e, where H = X' X is the Hessian. With H = U U' and U
// upper triangular, that is the sum over k of
//
//   (e[0] U[0][k] + ... + e[k] U[k][k])^2
//
// So the columns are rounded in turn, each to the code that makes its own term least, which offsets the errors of those
// before it. Columns with large inputs go first, while the most others are left to make up for them. The groups' ranges
// are chosen beforehand, with the errors weighted by H's diagonal, so the order leaves no trace in the format.
#pragma once

#include "zero_points/jobs.hpp"

namespace opsmith::quant {

// For the matrices that share an input. It lies in the caller's memory, and is for one thread and stream at a time.
class Hessian : public Handle {
 public:
  static int64_t floats_for(int64_t columns);

  Hessian(const Context& context, float* memory, int64_t columns);

  int64_t columns() const { return columns_; }

  // `x` is [tokens, columns]. All inputs come before the first matrix.
  void accumulate(const Context& context, const float* x, int64_t tokens);

  void encode(const Context& context, const ZeroPointEncoding& matrix);

 private:
  void require_own_device(const Context& context) const;
  HessianBlock block_at(int64_t first_column) const;
  void factor(const Context& context, const HessianBlock& block) const;
  void round(const Context& context, const ZeroPointEncoding& matrix, const HessianBlock& block) const;

  int32_t device_;
  int64_t columns_;
  int64_t block_size_;
  int64_t pitch_;
  float* squares_;  // [columns, pitch]: the blocks, one below another
  float* errors_;   // [block size, pitch]
  float* vectors_;  // [3, columns]
  int64_t tokens_ = 0;
  bool is_factored_ = false;
};

}  // namespace opsmith::quant
