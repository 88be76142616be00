#include "zero_points/functions.hpp"

#include <string_view>

namespace opsmith::quant {
namespace {

constexpr int64_t kMaxColumns = int64_t{1} << 30;

int64_t checked_columns(int64_t columns) {
  require(columns >= 1 && columns <= kMaxColumns, "a Hessian must have from 1 to ", kMaxColumns, " columns, but has ",
          columns);
  return columns;
}

ZeroPointEncoding zero_point_encoding(const char* format, const Tensor& x, int64_t group_size, const Tensor& codes,
                                      const Tensor& scales) {
  const int bits = zero_point_bits(format);
  require(bits != 0, "format must be int8_zero_point or int4_zero_point, but is \"", format, "\"");
  require(group_size == 32 || group_size == 64 || group_size == kMaxZeroPointGroup, format,
          " has groups of 32, 64 or 128, but group_size is ", group_size);
  require_apart(x, {&codes, &scales});
  const Encoding source = encoding_of(x, group_size, codes, bits, Seed(int64_t{-1}));
  return {source, bits, group_values<uint32_t>(scales, Type::kFloat32, source.grid)};
}

}  // namespace

int zero_point_bits(const char* format) {
  const std::string_view name = format;
  return name == "int4_zero_point" ? 4 : name == "int8_zero_point" ? 8 : 0;
}

void encode_searching(const Context& context, const char* format, const Tensor& x, int64_t group_size,
                      const Tensor& codes, const Tensor& scales, bool tries_present_ranges) {
  const ZeroPointEncoding matrix = zero_point_encoding(format, x, group_size, codes, scales);
  if (x.count() > 0) run(context, RangeSearch{matrix, nullptr, tries_present_ranges});
}

int64_t hessian_size(const Context& /*context*/, const Tensor& x) {
  return Hessian::floats_for(checked_columns(x.size(-1)));
}

Handle* make_hessian(const Context& context, const Tensor& memory, int64_t columns) {
  const int64_t needed = Hessian::floats_for(checked_columns(columns));
  require(memory.count() >= needed, "memory must hold ", needed, " floats, but holds ", memory.count());
  return new Hessian(context, memory.has_type(Type::kFloat32).is_contiguous().data<float>(), columns);
}

void accumulate(const Context& context, Hessian& hessian, const Tensor& x) {
  x.has_type(Type::kFloat32).has_shape({kAnySize, hessian.columns()}).is_contiguous();
  hessian.accumulate(context, x.data<float>(), x.size(0));
}

void encode_calibrated(const Context& context, const char* format, const Tensor& x, int64_t group_size,
                       const Tensor& codes, const Tensor& scales, Hessian& hessian) {
  const ZeroPointEncoding matrix =
      zero_point_encoding(format, x.has_shape({kAnySize, hessian.columns()}), group_size, codes, scales);
  if (x.count() > 0) hessian.encode(context, matrix);
}

}  // namespace opsmith::quant
