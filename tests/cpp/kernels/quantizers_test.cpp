#include "bundled_op.hpp"

namespace opsmith::kernels {
namespace {

constexpr int64_t kRows = 2;

// Calls check(x, columns) on two rows of every length and type.
template <class Check>
void for_each_input(Check check) {
  for (const Type type : kFloatTypes) {
    for (const int64_t columns : kLengths) {
      SCOPED_TRACE(std::string(name_of(type)) + " rows of " + std::to_string(columns));
      check(Array::random(type, {kRows, columns}, 7, -3, 5), columns);
    }
  }
}

struct Grouping {
  int64_t columns;
  int64_t size;

  int64_t groups() const { return (columns + size - 1) / size; }
  std::vector<int64_t> codes_shape(int bits) const { return {kRows, (columns * bits + 7) / 8}; }
  size_t group_of(size_t index) const { return index / columns * groups() + index % columns / size; }

  // Each group's least and greatest value.
  std::vector<std::pair<double, double>> ranges(const Values& values) const {
    std::vector<std::pair<double, double>> all(kRows * groups(), {HUGE_VAL, -HUGE_VAL});
    for (size_t at = 0; at < values.size(); ++at) {
      auto& [low, high] = all[group_of(at)];
      low = std::min(low, values[at]);
      high = std::max(high, values[at]);
    }
    return all;
  }

  uint32_t code_at(const Values& bytes, size_t index, int bits) const {
    return bits_at(bytes, index / columns * (bytes.size() / kRows) * 8 + index % columns * bits, bits);
  }
};

void check_integers(BundledOp& op, const std::string& format, const Array& x, const Grouping& grouping) {
  const int bits = format.back() - '0';
  const bool has_offset = format.front() == 'u';
  const Array codes(Type::kUint8, grouping.codes_shape(bits));
  const Array scales(Type::kFloat32, {kRows, grouping.groups()});
  const Array offsets(Type::kFloat32, {kRows, grouping.groups()});
  const Array out(x.type(), {kRows, grouping.columns});
  const OpsmithValue given = has_offset ? argument(offsets) : argument(nullptr);
  op.call("encode", format.c_str(), x, grouping.size, codes, scales, given, -1);
  op.call("decode", format.c_str(), codes, scales, given, grouping.size, nullptr, out);

  Values values = x.values();
  Values steps;
  Values origins;
  for (const auto& [low, high] : grouping.ranges(values)) {
    steps.push_back(has_offset ? (high - low) / ((1 << bits) - 1) : std::max(-low, high) / ((1 << (bits - 1)) - 1));
    origins.push_back(has_offset ? low : 0);
  }
  ASSERT_TRUE(is_close(scales, steps, 1e-7));
  ASSERT_EQ(offsets.values(), origins);
  const Values bytes = codes.values();
  for (size_t at = 0; at < values.size(); ++at) {
    const uint32_t code = grouping.code_at(bytes, at, bits);
    const double step = steps[grouping.group_of(at)];
    const double decoded = (has_offset ? code : with_sign(code, bits)) * step + origins[grouping.group_of(at)];
    ASSERT_NEAR(decoded, values[at], step * 0.5001) << "element " << at;
    values[at] = decoded;
  }
  EXPECT_TRUE(is_close(out, values, 2e-6));
}

TEST_P(Kernels, IntegerCodesAreTheNearest) {
  BundledOp op("quantizer", GetParam());
  for (const char* format : {"int8", "int4", "uint8", "uint4"}) {
    SCOPED_TRACE(format);
    for_each_input([&](const Array& x, int64_t columns) { check_integers(op, format, x, {columns, 50}); });
  }
}

TEST_P(Kernels, DeepSpeedsIntegerCodesAreTheNearest) {
  BundledOp op("quantizer", GetParam());
  for_each_input([&](const Array& x, int64_t columns) {
    const int bits = columns % 2 == 0 ? 4 : 8;
    const double half = 1 << (bits - 1);
    const Grouping grouping{columns, columns};
    const Array codes(Type::kUint8, grouping.codes_shape(bits));
    const Array steps(Type::kFloat32, {kRows});
    const Array out(x.type(), {kRows, columns});
    op.call("deepspeed_encode", x, nullptr, 0.0, kRows, bits, false, 1, 1, 1, codes, steps);
    op.call("deepspeed_decode", codes, steps, kRows, bits, false, out);

    Values values = x.values();
    const Values bytes = codes.values();
    const auto ranges = grouping.ranges(values);
    for (size_t at = 0; at < values.size(); ++at) {
      const auto [low, high] = ranges[grouping.group_of(at)];
      const double step = std::max(-low, high) / half;
      // The first of two nibbles is the high one.
      const double code = with_sign(grouping.code_at(bytes, bits == 4 ? at ^ 1 : at, bits), bits);
      ASSERT_NEAR(code, std::min(values[at] / step, half - 1), 0.5001) << "element " << at;
      values[at] = code * step;
    }
    EXPECT_TRUE(is_close(out, values, 2e-6));
  });
}

struct FloatCodes {
  std::string name;
  FloatFormat element;
  double largest;
};

double in_float32(double value) { return format_of(Type::kFloat32).nearest(value); }

// The scale of a group, and what is stored for it.
std::pair<double, double> scale_for(const FloatCodes& format, double most, double of_tensor) {
  if (format.name.starts_with("mx")) {
    const int exponent = std::ilogb(most) - std::ilogb(format.largest);
    return {std::ldexp(1, exponent), exponent + 127};
  }
  const double scale = in_float32(most / format.largest);
  if (format.name != "nvfp4") return {scale, scale};
  const FloatFormat e4m3{4, 3};
  const double share = e4m3.nearest(in_float32(scale / of_tensor));
  return {in_float32(share * of_tensor), e4m3.code_of(share)};
}

void check_floats(BundledOp& op, const FloatCodes& format, const Array& x, int64_t columns) {
  const bool two_level = format.name == "nvfp4";
  const bool plain = format.name.starts_with("fp");
  const Grouping grouping{columns, plain ? 50 : two_level ? 16 : 32};
  const Array codes(Type::kUint8, grouping.codes_shape(format.element.bits()));
  const Array scales(plain ? Type::kFloat32 : Type::kUint8, {kRows, grouping.groups()});
  const Array tensor_scale(Type::kFloat32, {});
  const Array out(x.type(), {kRows, columns});
  const OpsmithValue given = two_level ? argument(tensor_scale) : argument(nullptr);
  op.call("find_tensor_scale", x, tensor_scale);
  op.call("encode", format.name.c_str(), x, grouping.size, codes, scales, given, -1);
  op.call("decode", format.name.c_str(), codes, scales, given, grouping.size, nullptr, out);

  Values values = x.values();
  double most = 0;
  for (const double value : values) most = std::max(most, std::abs(value));
  const double of_tensor = in_float32(most / (448 * 6));
  ASSERT_EQ(tensor_scale.values()[0], of_tensor);
  Values factors;
  Values stored;
  for (const auto& [low, high] : grouping.ranges(values)) {
    std::tie(factors.emplace_back(), stored.emplace_back()) = scale_for(format, std::max(-low, high), of_tensor);
  }
  ASSERT_EQ(scales.values(), stored);
  const Values bytes = codes.values();
  for (size_t at = 0; at < values.size(); ++at) {
    const double scale = factors[grouping.group_of(at)];
    const double code =
        format.element.nearest(std::clamp(in_float32(values[at] / scale), -format.largest, format.largest));
    ASSERT_EQ(format.element.value_of(grouping.code_at(bytes, at, format.element.bits())), code) << "element " << at;
    values[at] = in_float32(code * scale);
  }
  EXPECT_TRUE(is_close(out, values, 0));
}

TEST_P(Kernels, FloatCodesAreExact) {
  BundledOp op("fp_quantizer", GetParam());
  const FloatCodes formats[] = {{"fp8_e4m3", {4, 3}, 448},   {"fp8_e5m2", {5, 2}, 57344}, {"fp6_e3m2", {3, 2}, 28},
                                {"fp4_e2m1", {2, 1}, 6},     {"fp12_e4m7", {4, 7}, 510},  {"mxfp8_e4m3", {4, 3}, 448},
                                {"mxfp6_e2m3", {2, 3}, 7.5}, {"nvfp4", {2, 1}, 6}};
  for (const FloatCodes& format : formats) {
    SCOPED_TRACE(format.name);
    for_each_input([&](const Array& x, int64_t columns) { check_floats(op, format, x, columns); });
  }
}

}  // namespace
}  // namespace opsmith::kernels
