// The op's functions. docs/quantizer-ops.md describes them.
#include <string_view>

#include "backend.hpp"
#include "deepspeed/functions.hpp"
#include "zero_points/functions.hpp"

namespace opsmith::quant {
namespace {

IntegerScheme scheme_named(const char* format) {
  if (const int bits = zero_point_bits(format)) return {bits, true, nullptr, nullptr, 1U << (bits - 1)};
  const std::string_view name = format;
  require(name == "int8" || name == "int4" || name == "uint8" || name == "uint4",
          "format must be one of int8, int4, uint8, uint4, int8_zero_point, int4_zero_point, but is \"", format, "\"");
  return {name.back() - '0', name.front() == 'u', nullptr, nullptr};
}

IntegerScheme with_arrays(IntegerScheme scheme, const Grid& grid, const Tensor& scales, const Tensor& offsets) {
  require(static_cast<bool>(offsets) == (scheme.has_offset && scheme.sign_bit == 0),
          "offsets must be given for uint8 and uint4, and for no other format");
  scheme.scales = group_values<float>(scales, Type::kFloat32, grid);
  if (offsets) scheme.offsets = group_values<float>(offsets, Type::kFloat32, grid);
  return scheme;
}

template <class SeedArgument>
void encode(const Context& context, const char* name, const Tensor& x, int64_t group_size, const Tensor& codes,
            const Tensor& scales, const Tensor& offsets, SeedArgument seed) {
  const IntegerScheme scheme = scheme_named(name);
  require_apart(x, {&codes, &scales, &offsets});
  const Encoding job = encoding_of(x, group_size, codes, scheme.bits(), Seed(seed));
  const IntegerScheme filled = with_arrays(scheme, job.grid, scales, offsets);
  if (scheme.sign_bit == 0) return run_encoding(context, filled, job);
  require(!job.stochastic(), name, " has no stochastic rounding");
  encode_searching(context, name, x, group_size, codes, scales, false);
}

void encode_again(const Context& context, const char* name, const Tensor& x, int64_t group_size, const Tensor& codes,
                  const Tensor& scales) {
  encode_searching(context, name, x, group_size, codes, scales, true);
}

void decode(const Context& context, const char* name, const Tensor& codes, const Tensor& scales, const Tensor& offsets,
            int64_t group_size, const Tensor& rows, const Tensor& out) {
  const IntegerScheme scheme = scheme_named(name);
  require_apart(out, {&codes, &scales, &offsets, &rows});
  const Decoding job = decoding_of(codes, group_size, scheme.bits(), rows, out);
  run_decoding(context, with_arrays(scheme, job.grid, scales, offsets), job);
}

}  // namespace
}  // namespace opsmith::quant

OPSMITH_OP(opsmith::function<opsmith::quant::encode<int64_t>>(
               "encode",
               "(str format, Tensor x, int group_size, Tensor! codes, Tensor! scales, Tensor!? offsets, int seed)"),
           opsmith::function<opsmith::quant::encode<const opsmith::Tensor&>>(
               "encode_seeded",
               "(str format, Tensor x, int group_size, Tensor! codes, Tensor! scales, Tensor!? offsets, Tensor seed)"),
           opsmith::function<opsmith::quant::decode>(
               "decode",
               "(str format, Tensor codes, Tensor scales, Tensor? offsets, int group_size, Tensor? rows, Tensor! out)"),
           opsmith::function<opsmith::quant::encode_again>(
               "encode_again", "(str format, Tensor x, int group_size, Tensor! codes, Tensor! scales)"),
           opsmith::function<opsmith::quant::hessian_size>("hessian_size", "(Tensor x) -> int"),
           opsmith::function<opsmith::quant::make_hessian>("hessian", "(Tensor! memory, int columns) -> Handle"),
           opsmith::function<opsmith::quant::accumulate>("accumulate", "(Handle hessian, Tensor x)"),
           opsmith::function<opsmith::quant::encode_calibrated>(
               "encode_calibrated",
               "(str format, Tensor x, int group_size, Tensor! codes, Tensor! scales, Handle hessian)"),
           OPSMITH_DEEPSPEED_FUNCTIONS)
