// The parts of a transformer from their definitions, in double. Tokens' rows lie one after another.
#pragma once

#include <utility>

#include "bundled_op.hpp"

namespace opsmith::kernels {

inline constexpr double kEpsilon = 1e-2;

Values plus(Values one, const Values& other);

// A weight and a bias, as a product or as a norm.
struct Affine {
  Affine(Type type, std::vector<int64_t> shape, uint32_t seed, double reach)
      : bias(Array::random(type, {shape[0]}, seed + 100)),
        weight(Array::random(type, std::move(shape), seed, -reach, reach)) {}

  Values times(const Values& x) const;
  Values normalize(Values x) const;
  // Ignores the bias.
  Values rms_normalize(Values x) const;
  // Each expert has an equal share of the rows.
  OpsmithValue as_experts(BundledOp& op, int64_t experts) const;

  Array bias;
  Array weight;
};

struct Coding {
  const char* name;
  int bits;
  FloatFormat format;  // without an exponent for integers
  int64_t group_columns = 128;
  bool has_zero_points = false;
};

inline constexpr Coding kCodings[] = {{"int8", 8, {}},
                                      {"int4", 4, {}},
                                      {"fp8_e4m3", 8, {4, 3}},
                                      {"fp6_e3m2", 6, {3, 2}},
                                      {"int4_zero_point", 4, {}, 64, true},
                                      {"int4_zero_point", 4, {}, 32, true},
                                      {"int8_zero_point", 8, {}, 32, true}};

// Random codes, whose weights lie within about `reach` of zero.
class CodedMatrix {
 public:
  CodedMatrix(const Coding& coding, int64_t rows, int64_t columns, uint32_t seed, double reach);

  OpsmithValue handle(BundledOp& op) const;
  // Each expert has an equal share of the rows.
  OpsmithValue as_experts(BundledOp& op, int64_t experts) const;
  Values times(const Values& x) const;

 private:
  Coding coding_;
  int64_t columns_;
  Array bias_;
  Array codes_;
  Array scales_;
};

struct Attending {
  size_t heads;
  size_t key_heads;
  size_t size;
  double scale;
  size_t window;  // 0 for none
};

// Causal attention over one sequence's cache of one layer, which holds just the queries' tokens.
Values attend(const Attending& shape, const Values& queries, const Values& cache);

// What that cache should hold.
Values as_cache(const Attending& shape, const Values& keys, const Values& values);

}  // namespace opsmith::kernels
