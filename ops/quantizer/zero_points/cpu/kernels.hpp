#pragma once

#include "common/isa_dispatch.hpp"
#include "zero_points/jobs.hpp"

namespace opsmith {

inline constexpr int kSearchedRows = 16;

// Each does one tile, from this row and column on.
OPSMITH_DECLARE_FOR_EACH_ISA(void search_rows(const quant::RangeSearch& job, int64_t first_row);
                             void multiply_tile(const quant::Gemm& job, int64_t first_row, int64_t first_column);)

}  // namespace opsmith
