// The op's functions. docs/quantizer-ops.md describes them.
#include <string_view>

#include "backend.hpp"
#include "deepspeed/functions.hpp"

namespace opsmith::quant {
namespace {

IntegerScheme scheme_named(std::string_view name) {
  require(name == "int8" || name == "int4" || name == "uint8" || name == "uint4",
          "format must be one of int8, int4, uint8, uint4, but is \"", name.data(), "\"");
  return {name.back() - '0', name.front() == 'u', nullptr, nullptr};
}

IntegerScheme with_arrays(IntegerScheme scheme, const Grid& grid, const Tensor& scales, const Tensor& offsets) {
  require(static_cast<bool>(offsets) == scheme.has_offset,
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
  run_encoding(context, with_arrays(scheme, job.grid, scales, offsets), job);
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
           OPSMITH_DEEPSPEED_FUNCTIONS)
