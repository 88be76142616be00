// The op's functions for the formats with zero points. docs/quantizer-ops.md describes them.
#pragma once

#include "zero_points/gptq.hpp"

namespace opsmith::quant {

// The width of a code in int4_zero_point or int8_zero_point, and 0 for any other name.
int zero_point_bits(const char* format);

void encode_searching(const Context& context, const char* format, const Tensor& x, int64_t group_size,
                      const Tensor& codes, const Tensor& scales, bool tries_present_ranges);

int64_t hessian_size(const Context& context, const Tensor& x);
Handle* make_hessian(const Context& context, const Tensor& memory, int64_t columns);
void accumulate(const Context& context, Hessian& hessian, const Tensor& x);
void encode_calibrated(const Context& context, const char* format, const Tensor& x, int64_t group_size,
                       const Tensor& codes, const Tensor& scales, Hessian& hessian);

}  // namespace opsmith::quant
