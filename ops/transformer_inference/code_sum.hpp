// The job that turns the codes of several codebooks into one input.
#pragma once

#include "matrix.hpp"
#include "opsmith/op.hpp"

namespace opsmith::inference {

inline constexpr int kMaxCodebooks = 32;

// For each sequence, out = the sum of tables[k][codes[k]] over k, plus `added`. A step takes [sequences, queries,
// width], and this job fills one of its queries.
struct CodeSum {
  Linear tables[kMaxCodebooks];
  const int64_t* codes[kMaxCodebooks] = {};  // each [sequences]; one outside its table takes the nearest row
  int32_t count = 0;
  Floats added;  // optional; a row for each sequence
  int64_t added_stride = 0;
  int64_t sequences = 0;
  int64_t width = 0;

  Floats out;
  int64_t queries = 1;
  int64_t query = 0;
  int64_t* positions = nullptr;  // optional; [sequences, queries], where the query gets `position`
  int64_t position = 0;

  OPSMITH_INLINE void fill(int64_t sequence, int64_t column) const {
    float sum = 0;
    for (int32_t index = 0; index < count; ++index) {
      const int64_t code = codes[index][sequence];
      const int64_t last = tables[index].rows - 1;
      const int64_t row = code < last ? code : last;
      sum += tables[index].at(row < 0 ? 0 : row, column);
    }
    const int64_t token = sequence * queries + query;
    out.set(token * width + column, added ? sum + added.get(sequence * added_stride + column) : sum);
    if (positions != nullptr && column == 0) positions[token] = position;
  }
};

void run(const Context& context, const CodeSum& job);

}  // namespace opsmith::inference
