// The op's functions for DeepSpeed's integer layouts. docs/deepspeed-integer-layouts.md describes them.
#pragma once

#include "opsmith/op.hpp"

namespace opsmith::deepspeed {

void deepspeed_encode(const Context& context, const Tensor& x, const Tensor& error, double error_beta, int64_t groups,
                      int64_t bits, bool asymmetric, int64_t pipeline, int64_t nodes, int64_t devices_per_node,
                      const Tensor& codes, const Tensor& params);

void deepspeed_reduce(const Context& context, const Tensor& codes, const Tensor& params, const Tensor& error,
                      double error_beta, int64_t in_groups, int64_t out_groups, int64_t bits, bool asymmetric,
                      int64_t devices_per_node, const Tensor& out_codes, const Tensor& out_params);

void deepspeed_decode(const Context& context, const Tensor& codes, const Tensor& params, int64_t groups, int64_t bits,
                      bool asymmetric, const Tensor& out);

void deepspeed_decode_unsigned(const Context& context, const Tensor& codes, const Tensor& scales, const Tensor& minima,
                               int64_t groups, int64_t bits, const Tensor& out);

void deepspeed_round(const Context& context, const Tensor& x, int64_t groups, int64_t bits, bool asymmetric,
                     int64_t seed);

void deepspeed_round_seeded(const Context& context, const Tensor& x, int64_t groups, int64_t bits, bool asymmetric,
                            const Tensor& seed);

}  // namespace opsmith::deepspeed

#define OPSMITH_DEEPSPEED_FUNCTIONS                                                                                   \
  opsmith::function<opsmith::deepspeed::deepspeed_encode>(                                                            \
      "deepspeed_encode",                                                                                             \
      "(Tensor x, Tensor!? error, float error_beta, int groups, int bits, bool asymmetric, int pipeline, "            \
      "int nodes, int devices_per_node, Tensor! codes, Tensor! params)"),                                             \
      opsmith::function<opsmith::deepspeed::deepspeed_reduce>(                                                        \
          "deepspeed_reduce",                                                                                         \
          "(Tensor codes, Tensor params, Tensor!? error, float error_beta, int in_groups, int out_groups, int bits, " \
          "bool asymmetric, int devices_per_node, Tensor! out_codes, Tensor! out_params)"),                           \
      opsmith::function<opsmith::deepspeed::deepspeed_decode>(                                                        \
          "deepspeed_decode", "(Tensor codes, Tensor params, int groups, int bits, bool asymmetric, Tensor! out)"),   \
      opsmith::function<opsmith::deepspeed::deepspeed_decode_unsigned>(                                               \
          "deepspeed_decode_unsigned",                                                                                \
          "(Tensor codes, Tensor scales, Tensor minima, int groups, int bits, Tensor! out)"),                         \
      opsmith::function<opsmith::deepspeed::deepspeed_round>(                                                         \
          "deepspeed_round", "(Tensor! x, int groups, int bits, bool asymmetric, int seed)"),                         \
      opsmith::function<opsmith::deepspeed::deepspeed_round_seeded>(                                                  \
          "deepspeed_round_seeded", "(Tensor! x, int groups, int bits, bool asymmetric, Tensor seed)")
