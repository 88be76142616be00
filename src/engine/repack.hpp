// From a checkpoint's quantized matrix to the op's layout, with the same values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "model/packed_matrix.hpp"
#include "runtime/threads.hpp"

namespace opsmith::engine {

// Fills `codes`, [rows, row_bytes], and `scales`, [rows, groups] of float32, in host memory. The columns follow the
// matrix's input order. Row r is the checkpoint's row_order[r], or r if that is empty. A scale beside a zero point
// gives up its lowest 4 or 8 bits, which are zeros unless it was stored as float32.
// Throws CallError for a scale or an FP8 code that is not finite.
void repack(const model::PackedMatrix& matrix, std::span<const int32_t> row_order, const runtime::Threads& threads,
            std::byte* codes, std::byte* scales);

}  // namespace opsmith::engine
