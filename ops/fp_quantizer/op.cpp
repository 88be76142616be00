// The op's formats and functions. docs/quantizer-ops.md describes them.
#include <string>
#include <string_view>

#include "backend.hpp"

namespace opsmith::quant {
namespace {

struct Format {
  std::string_view name;
  Minifloat element;
  ScaleKind kind = ScaleKind::kFloat;
};

constexpr Minifloat kE5M2{5, 2, 57344};
constexpr Minifloat kE3M2{3, 2, 28};
constexpr Minifloat kE2M3{2, 3, 7.5};
constexpr Minifloat kE2M1{2, 1, 6};

constexpr Format kFormats[] = {{"fp8_e4m3", e4m3()},
                               {"fp8_e5m2", kE5M2},
                               {"fp6_e3m2", kE3M2},
                               {"fp6_e2m3", kE2M3},
                               {"fp4_e2m1", kE2M1},
                               {"fp12_e4m7", {4, 7, 510}},
                               {"mxfp8_e4m3", e4m3(), ScaleKind::kPowerOfTwo},
                               {"mxfp8_e5m2", kE5M2, ScaleKind::kPowerOfTwo},
                               {"mxfp6_e3m2", kE3M2, ScaleKind::kPowerOfTwo},
                               {"mxfp6_e2m3", kE2M3, ScaleKind::kPowerOfTwo},
                               {"mxfp4_e2m1", kE2M1, ScaleKind::kPowerOfTwo},
                               {"nvfp4", kE2M1, ScaleKind::kTwoLevel},
                               {"deepspeed_fp8_e4m3", {4, 3, 480, false}, ScaleKind::kPacked},
                               {"deepspeed_fp8_e5m2", {5, 2, 114688, false}, ScaleKind::kPacked},
                               {"deepspeed_fp6_e3m2", {3, 2, 28, false}, ScaleKind::kPacked},
                               {"deepspeed_fp4_e2m1", {2, 1, 6, false}, ScaleKind::kPacked},
                               {"deepspeed_fp12_e4m7", {4, 7, 510, false}, ScaleKind::kPacked}};

const Format& format_named(const char* name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
  }
  std::string names;
  for (const Format& format : kFormats) names.append(names.empty() ? "" : ", ").append(format.name);
  reject("format must be one of ", names.c_str(), ", but is \"", name, "\"");
}

float* one_float(const Tensor& tensor) {
  require(tensor.count() == 1, tensor.name(), " must have one element, but has ", tensor.count());
  return tensor.has_type(Type::kFloat32).data<float>();
}

FloatScheme scheme_of(const Format& format, const Grid& grid, int64_t group_size, const Tensor& scales,
                      const Tensor& tensor_scale) {
  const bool two_level = format.kind == ScaleKind::kTwoLevel;
  require(static_cast<bool>(tensor_scale) == two_level,
          "tensor_scale must be given for nvfp4, and for no other format");
  FloatScheme scheme{format.element, format.kind, scales.data<uint8_t>(), 0,
                     two_level ? one_float(tensor_scale) : nullptr};
  if (format.kind == ScaleKind::kPacked) {
    require(grid.groups <= 1, "a row is one group in DeepSpeed's layout, so group_size must be ", grid.columns,
            ", but is ", group_size);
    scheme.scale_pitch = require_byte_rows(scales, grid.rows, sizeof(float));
  } else if (format.kind == ScaleKind::kFloat) {
    group_values<float>(scales, Type::kFloat32, grid);
  } else {
    const int fixed = two_level ? 16 : 32;
    require(group_size == fixed, "group_size must be ", fixed, " for ", format.name.data(), ", but is ", group_size);
    group_values<uint8_t>(scales, Type::kUint8, grid);
  }
  return scheme;
}

// The least float that rounds to the type's infinity.
float overflow_of(Type type) {
  if (type == Type::kFloat16) return 0x1.ffep15F;
  return type == Type::kBfloat16 ? 0x1.ffp127F : infinity();
}

template <class SeedArgument>
void encode(const Context& context, const char* name, const Tensor& x, int64_t group_size, const Tensor& codes,
            const Tensor& scales, const Tensor& tensor_scale, SeedArgument seed) {
  const Format& format = format_named(name);
  require_apart(x, {&codes, &scales, &tensor_scale});
  const Encoding job = encoding_of(x, group_size, codes, format.element.bits(), Seed(seed));
  FloatScheme scheme = scheme_of(format, job.grid, group_size, scales, tensor_scale);
  scheme.never_saturate = job.stochastic();
  scheme.top_binade = x.type() == Type::kFloat16 ? 0x1p15F : 0x1p127F;
  scheme.overflow = overflow_of(x.type());
  run_encoding(context, scheme, job);
}

void decode(const Context& context, const char* name, const Tensor& codes, const Tensor& scales,
            const Tensor& tensor_scale, int64_t group_size, const Tensor& rows, const Tensor& out) {
  const Format& format = format_named(name);
  require_apart(out, {&codes, &scales, &tensor_scale, &rows});
  const Decoding job = decoding_of(codes, group_size, format.element.bits(), rows, out);
  run_decoding(context, scheme_of(format, job.grid, group_size, scales, tensor_scale), job);
}

void find_tensor_scale(const Context& context, const Tensor& x, const Tensor& tensor_scale) {
  require_floats(x);
  write_tensor_scale(context, {{x.data(), x.type()}, layout_of(x, memory_order(x)), x.count()},
                     one_float(tensor_scale));
}

}  // namespace
}  // namespace opsmith::quant

OPSMITH_OP(
    opsmith::function<opsmith::quant::encode<int64_t>>(
        "encode",
        "(str format, Tensor x, int group_size, Tensor! codes, Tensor! scales, Tensor? tensor_scale, int seed)"),
    opsmith::function<opsmith::quant::encode<const opsmith::Tensor&>>(
        "encode_seeded",
        "(str format, Tensor x, int group_size, Tensor! codes, Tensor! scales, Tensor? tensor_scale, Tensor seed)"),
    opsmith::function<opsmith::quant::decode>(
        "decode",
        "(str format, Tensor codes, Tensor scales, Tensor? tensor_scale, int group_size, Tensor? rows, Tensor! out)"),
    opsmith::function<opsmith::quant::find_tensor_scale>("find_tensor_scale", "(Tensor x, Tensor! tensor_scale)"))
