// Checks the values of a ragged step's index tensors. A GPU's cannot be read without waiting for it.
#include <algorithm>

#include "backend.hpp"

namespace opsmith::inference {
namespace {

void check_tokens(const Stack& stack, const Embedding& inputs, int64_t previous_tokens) {
  for (int64_t token = 0; token < inputs.tokens; ++token) {
    int64_t id = inputs.ids[token];
    const bool is_given = id == Embedding::kGiven;
    require(!is_given || inputs.given, "tokens[", token, "] asks for a row of embeddings, which is None");
    if (id < 0 && !is_given) {
      require(-1 - id < previous_tokens, "tokens[", token, "] asks for previous[", -1 - id, "], which is not there");
      id = inputs.previous[-1 - id];
    }
    require(is_given || (id >= 0 && id < stack.token_table.rows), "tokens[", token, "] is ", id, ", but the table has ",
            stack.token_table.rows, " rows");
    require(stack.position_table.rows == 0 || inputs.positions[token] < stack.position_table.rows, "positions[", token,
            "] is ", inputs.positions[token], ", but the table has ", stack.position_table.rows, " rows");
  }
}

// 0 if some layer sees every position.
int32_t widest_window(const Stack& stack) {
  int32_t widest = 0;
  for (const Block& block : stack.blocks) {
    if (block.attention.scoring.window == 0) return 0;
    widest = std::max(widest, block.attention.scoring.window);
  }
  return widest;
}

void check_batch(const Batch& batch, int64_t tokens, int32_t window, int64_t pages) {
  require(batch.query_starts[0] == 0 && batch.query_starts[batch.sequences] == tokens,
          "query_starts must run from 0 to ", tokens);
  for (int32_t sequence = 0; sequence < batch.sequences; ++sequence) {
    const int64_t queries = int64_t{batch.query_starts[sequence + 1]} - batch.query_starts[sequence];
    const int64_t most = sequence < batch.decodes ? 1 : batch.max_queries;
    require(queries >= 1 && queries <= most, "sequence ", sequence, " must have 1 to ", most, " queries, but has ",
            queries);
    const int32_t length = batch.lengths[sequence];
    require(length >= queries && length <= batch.max_length, "lengths[", sequence, "] must be from ", queries, " to ",
            batch.max_length, ", but is ", length);
    const int32_t first = batch.first_visible(batch.past(sequence), window);
    for (int32_t index = first >> batch.cache.page_shift; index <= (length - 1) >> batch.cache.page_shift; ++index) {
      const int32_t page = batch.page_table[sequence * batch.table_stride + index];
      require(page >= 0 && page < pages, "page_table[", sequence, ", ", index, "] is ", page, ", but the cache has ",
              pages, " pages");
    }
  }
}

}  // namespace

void check_indices(const Stack& stack, const Step& step, int64_t pages, int64_t previous_tokens) {
  check_tokens(stack, step.embedding, previous_tokens);
  check_batch(step.batches[0], step.tokens(), widest_window(stack), pages);
  for (int64_t row = 0; row < step.row_count; ++row)
    require(step.rows[row] >= 0 && step.rows[row] < step.tokens(), "rows[", row, "] is ", step.rows[row],
            ", but there are ", step.tokens(), " tokens");
}

}  // namespace opsmith::inference
