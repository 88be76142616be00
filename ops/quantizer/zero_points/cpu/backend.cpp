#include "zero_points/cpu/kernels.hpp"

namespace opsmith::quant {

void run(const Context& context, const RangeSearch& job) {
  const auto search = OPSMITH_FOR_ISA(context.isa(), search_rows);
  context.parallel_for(ceil_div<int64_t>(job.source.grid.rows, kSearchedRows), 1, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) search(job, tile * kSearchedRows);
  });
}

void run(const Context& context, const Gemm& job) {
  const auto multiply = OPSMITH_FOR_ISA(context.isa(), multiply_tile);
  const auto across = ceil_div<int64_t>(job.b.count, Gemm::kTile);
  const auto down = ceil_div<int64_t>(job.a.count, Gemm::kTile);
  // Only the tiles with work are counted, so that equal ranges are equal shares.
  const auto tiles_in = [&](int64_t row) { return job.is_lower ? row + 1 : across; };
  context.parallel_for(job.is_lower ? down * (down + 1) / 2 : down * across, 1, [&](int64_t begin, int64_t end) {
    int64_t row = 0;
    for (int64_t tile = begin, column = begin; tile < end; ++tile, ++column) {
      while (column >= tiles_in(row)) column -= tiles_in(row++);
      multiply(job, row * Gemm::kTile, column * Gemm::kTile);
    }
  });
}

void run(const Context& context, const IndexedJob& job, int64_t count) {
  constexpr int64_t kGrain = 64;
  std::visit(
      [&](const auto& each) {
        context.parallel_for(count, kGrain, [&](int64_t begin, int64_t end) {
          for (int64_t index = begin; index < end; ++index) each(index);
        });
      },
      job);
}

}  // namespace opsmith::quant
