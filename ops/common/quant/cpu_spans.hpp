// Shares an encoding or a decoding out among the threads.
#pragma once

#include <numeric>

#include "common/huge_pages.hpp"
#include "common/quant/jobs.hpp"
#include "common/quant/octet.hpp"
#include "opsmith/op.hpp"

namespace opsmith::quant {

// Some columns of one row, from the start of a byte. For an encoding it holds whole groups.
struct Span {
  int64_t row;
  int64_t begin;
  int64_t end;
};

// Spans are as long as `unit` allows, up to about kSpanLength.
template <class Body>
void for_each_span(const Context& context, int64_t rows, int64_t columns, int64_t unit, Body body) {
  constexpr int64_t kSpanLength = 1 << 14;
  if (columns == 0) return;
  const int64_t length = std::min(columns, ceil_div(kSpanLength, unit) * unit);
  const int64_t in_row = ceil_div(columns, length);
  context.parallel_for(rows * in_row, ceil_div(2 * kSpanLength, length), [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const int64_t begin = index % in_row * length;
      body(Span{index / in_row, begin, std::min(begin + length, columns)});
    }
  });
}

template <class Scheme, class Kernel>
void encode_spans(const Context& context, const Scheme& scheme, Encoding job, Kernel kernel) {
  if (job.grid.is_seamless(scheme.bits())) ask_for_huge_pages(job.grid.codes, job.grid.rows * job.grid.pitch);
  // A random draw depends on the row.
  if (!job.stochastic() && job.grid.is_seamless(scheme.bits())) job.grid = job.grid.as_one_row();
  for_each_span(context, job.grid.rows, job.grid.columns, std::lcm<int64_t>(job.grid.group_size, kOctet),
                [&](const Span& span) { kernel(scheme, job, span); });
}

template <class Scheme, class Kernel>
void decode_spans(const Context& context, const Scheme& scheme, Decoding job, Kernel kernel) {
  // An empty list of rows has no address, and would pass for none.
  if (job.out_rows == 0) return;
  for (int64_t index = 0; job.chosen != nullptr && index < job.out_rows; ++index) {
    require(job.chosen[index] >= 0 && job.chosen[index] < job.grid.rows, "rows[", index, "] is ", job.chosen[index],
            ", but there are ", job.grid.rows, " rows");
  }
  ask_for_huge_pages(job.out.data, job.out_rows * job.grid.columns * size_of(job.out.type));
  if (job.chosen == nullptr && job.grid.is_seamless(scheme.bits())) {
    job.grid = job.grid.as_one_row();
    job.out_rows = 1;
  }
  for_each_span(context, job.out_rows, job.grid.columns, kOctet, [&](const Span& span) { kernel(scheme, job, span); });
}

}  // namespace opsmith::quant
