// Checks the arguments and makes jobs of them.
#include "deepspeed/functions.hpp"

#include "deepspeed/jobs.hpp"

namespace opsmith::deepspeed {
namespace {

Coding packed_coding(int64_t bits, bool asymmetric) {
  require(bits == 4 || bits == 8, "bits must be 4 or 8, but is ", bits);
  return {static_cast<int>(bits), asymmetric};
}

Groups split(int64_t values, const char* name, int64_t groups) {
  require(groups > 0 || (groups == 0 && values == 0), name, " must be 1 or more, but is ", groups);
  if (groups == 0) return {};
  require(values % groups == 0, values, " values do not split into ", groups, " equal groups\n  fix: choose ", name,
          " to divide ", values, ", or pad the tensor");
  return {groups, values / groups};
}

Groups split_packed(int64_t values, const char* name, int64_t count, const Coding& coding) {
  const Groups groups = split(values, name, count);
  require(coding.bits == 8 || groups.length % 2 == 0, "a group of 4-bit codes must fill whole bytes, but has ",
          groups.length, " values\n  fix: choose ", name, " so that each has an even number of values");
  return groups;
}

// Returns the quotient.
int64_t divide_groups(int64_t groups, const char* name, int64_t divisor) {
  require(divisor >= 1, name, " must be 1 or more, but is ", divisor);
  require(groups % divisor == 0, groups, " groups cannot be shared equally when ", name, " is ", divisor,
          "\n  fix: make the number of groups a multiple of the number of parts");
  return groups / divisor;
}

const Tensor& with_count(const Tensor& tensor, int64_t count) {
  require(tensor.count() == count, tensor.name(), " must have ", count, " elements, but has ", tensor.count());
  return tensor.is_contiguous();
}

uint8_t* codes_of(const Tensor& tensor, const Coding& coding, int64_t values) {
  require(tensor.type() == Type::kInt8 || tensor.type() == Type::kUint8, tensor.name(),
          " must be int8 or uint8, but is ", name_of(tensor.type()));
  return with_count(tensor, coding.bytes_for(values)).data<uint8_t>();
}

float* params_of(const Tensor& tensor, const Coding& coding, int64_t groups) {
  require(tensor.count() % coding.params_per_group() == 0 && tensor.count() / coding.params_per_group() == groups,
          tensor.name(), " must have ", coding.asymmetric ? "a step and an offset" : "one step", " for each of ",
          groups, " groups, but has ", tensor.count(),
          " elements\n  fix: pass the number of groups and the quantization type that it was made with");
  return tensor.has_type(Type::kFloat32).is_contiguous().data<float>();
}

EncodeJob encoding_into(const Tensor& codes, const Tensor& params, const Coding& coding, const Groups& groups,
                        const Tensor& error, double error_beta) {
  require(error_beta >= 0 && error_beta <= 1, "error_beta must be from 0 to 1, but is ", error_beta);
  EncodeJob job{};
  job.coding = coding;
  job.groups = groups;
  if (error) job.error = floats_of(with_count(error, groups.values()));
  job.error_beta = static_cast<float>(error_beta);
  job.codes = codes_of(codes, coding, groups.values());
  job.params = params_of(params, coding, groups.count);
  return job;
}

DecodeJob decoding_into(const Tensor& out, const Tensor& codes, const Coding& coding, int64_t groups) {
  DecodeJob job{};
  job.coding = coding;
  job.groups = split_packed(out.count(), "groups", groups, coding);
  job.codes = codes_of(codes, coding, out.count());
  job.out = floats_of(out);
  return job;
}

void round_in_place(const Context& context, const Tensor& x, int64_t groups, int64_t bits, bool asymmetric, Seed seed) {
  require(bits >= 1 && bits <= FLT_MANT_DIG, "bits must be from 1 to ", FLT_MANT_DIG, ", but is ", bits);
  const RoundJob job{{static_cast<int>(bits), asymmetric}, split(x.count(), "groups", groups), floats_of(x), seed};
  if (x.count() > 0) run(context, job);
}

}  // namespace

void deepspeed_encode(const Context& context, const Tensor& x, const Tensor& error, double error_beta, int64_t groups,
                      int64_t bits, bool asymmetric, int64_t pipeline, int64_t nodes, int64_t devices_per_node,
                      const Tensor& codes, const Tensor& params) {
  const Coding coding = packed_coding(bits, asymmetric);
  EncodeJob job =
      encoding_into(codes, params, coding, split_packed(x.count(), "groups", groups, coding), error, error_beta);
  job.x = floats_of(x);
  job.in_float16 = job.x.type == Type::kFloat16 && job.error.type == Type::kFloat16;
  const int64_t of_device = divide_groups(divide_groups(groups, "nodes", nodes), "devices_per_node", devices_per_node);
  job.swizzle = {pipeline, nodes, devices_per_node, divide_groups(of_device, "pipeline", pipeline)};
  if (groups > 0) run(context, job);
}

void deepspeed_reduce(const Context& context, const Tensor& codes, const Tensor& params, const Tensor& error,
                      double error_beta, int64_t in_groups, int64_t out_groups, int64_t bits, bool asymmetric,
                      int64_t devices_per_node, const Tensor& out_codes, const Tensor& out_params) {
  constexpr int64_t kMostParts = 1 << 30;
  require(devices_per_node <= kMostParts, "devices_per_node must be at most ", kMostParts, ", but is ",
          devices_per_node);
  const Coding coding = packed_coding(bits, asymmetric);
  const Groups all = split_packed(codes.count() * (8 / bits), "in_groups", in_groups, coding);
  const Parts parts{codes_of(codes, coding, all.values()),
                    params_of(params, coding, in_groups),
                    static_cast<int>(devices_per_node),
                    {divide_groups(in_groups, "devices_per_node", devices_per_node), all.length}};
  const Groups groups = split_packed(parts.groups.values(), "out_groups", out_groups, coding);
  EncodeJob job = encoding_into(out_codes, out_params, coding, groups, error, error_beta);
  job.parts = parts;
  job.in_float16 = job.error.type == Type::kFloat16;
  if (out_groups > 0) run(context, job);
}

void deepspeed_decode(const Context& context, const Tensor& codes, const Tensor& params, int64_t groups, int64_t bits,
                      bool asymmetric, const Tensor& out) {
  DecodeJob job = decoding_into(out, codes, packed_coding(bits, asymmetric), groups);
  job.params = params_of(params, job.coding, groups);
  if (out.count() > 0) run(context, job);
}

void deepspeed_decode_unsigned(const Context& context, const Tensor& codes, const Tensor& scales, const Tensor& minima,
                               int64_t groups, int64_t bits, const Tensor& out) {
  DecodeJob job = decoding_into(out.has_type(Type::kFloat16), codes, packed_coding(bits, true), groups);
  job.scales = with_count(scales, groups).has_type(Type::kFloat16).data<Float16>();
  job.minima = with_count(minima, groups).has_type(Type::kFloat16).data<Float16>();
  if (out.count() > 0) run(context, job);
}

void deepspeed_round(const Context& context, const Tensor& x, int64_t groups, int64_t bits, bool asymmetric,
                     int64_t seed) {
  round_in_place(context, x, groups, bits, asymmetric, Seed(seed));
}

void deepspeed_round_seeded(const Context& context, const Tensor& x, int64_t groups, int64_t bits, bool asymmetric,
                            const Tensor& seed) {
  round_in_place(context, x, groups, bits, asymmetric, Seed(seed));
}

}  // namespace opsmith::deepspeed
