#include "engine/lockstep_batch.hpp"

#include <algorithm>
#include <utility>
#include <variant>

#include "engine/page_tables.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

// The cache moves when it grows, so it starts with room for so many new tokens.
constexpr int64_t kTokensAhead = 128;

}  // namespace

// The regions are the op's arguments of the same names.
struct LockstepBatch::Inputs {
  Inputs(const Launch& step, std::span<const Row> all, int64_t page_size) {
    for (const Chunk& chunk : step.chunks) {
      token_count += chunk.count;
      max_queries = std::max(max_queries, chunk.count);
      max_length = std::max(max_length, all[chunk.row].computed + chunk.count);
    }
    const int64_t sequences = std::ssize(step.chunks);
    const int64_t table_width = pages_needed(max_length, page_size, 0);
    query_starts = layout.add(Type::kInt32, sequences + 1);
    lengths = layout.add(Type::kInt32, sequences);
    rows = layout.add(Type::kInt32, step.makes_logits ? sequences : 0);
    tokens = layout.add(Type::kInt32, token_count);
    positions = layout.add(Type::kInt64, 2, token_count);
    page_table = layout.add(Type::kInt32, sequences, table_width);
    pasts = layout.add(Type::kInt32, step.parents ? sequences : 0);
    parent_table = layout.add(Type::kInt32, pasts.rows, table_width);
  }

  BufferLayout layout{64};
  Region query_starts, lengths, rows, tokens, positions, page_table, pasts, parent_table;
  int64_t token_count = 0;
  int64_t max_queries = 0;
  int64_t max_length = 0;
};

LockstepBatch::LockstepBatch(const Model& model, const GenerationPlan& plan, GenerationMemory& memory)
    : model_(model),
      plan_(plan),
      memory_(memory),
      options_(with_defaults({}, model.width, model.op->device())),
      cache_(model, memory.allocator(), memory.stream(), options_),
      pool_(*options_.page_size, cache_.page_limit(), [this](int64_t pages) { return cache_.grow(pages); }) {
  for (const std::vector<Prompt>* list : {&plan.prompts, &plan.negatives}) {
    for (const Prompt& prompt : *list) rows_.insert(rows_.end(), prompt.copies, Row{&prompt});
  }
}

std::vector<int64_t> LockstepBatch::start_prefill(const OpCaller& op) {
  const int64_t page_size = pool_.page_size();
  const auto is_first_copy = [&](int64_t row) { return row == 0 || rows_[row - 1].prompt != rows_[row].prompt; };
  // Each copy computes the last page for itself, since it will write there.
  std::vector<int64_t> ends(rows_.size());
  int64_t pages = plan_.beams ? size() : 0;
  for (int64_t row = 0; row < size(); ++row) {
    const Prompt& prompt = *rows_[row].prompt;
    const int64_t shared = prompt.copies > 1 && !plan_.prefills_at_once ? (prompt.length - 1) / page_size : 0;
    const int64_t length = prompt.length + std::min(plan_.max_tokens - 1, kTokensAhead);
    ends[row] = is_first_copy(row) ? shared * page_size : 0;
    pages += pages_needed(length - (is_first_copy(row) ? 0 : shared * page_size), page_size, model_.window);
  }
  cache_.grow(std::min(pages, cache_.page_limit()));

  prefill_up_to(op, ends, 0);
  for (int64_t row = 0; row < size(); ++row) {
    ends[row] = rows_[row].prompt->length - 1;
    if (is_first_copy(row)) continue;
    rows_[row] = rows_[row - 1];
    for (const PageId page : std::span(rows_[row].pages).subspan(rows_[row].released)) pool_.retain(page);
  }
  if (!plan_.prefills_at_once) prefill_up_to(op, ends, std::max<int64_t>(*options_.max_step_tokens - size(), 0));

  std::vector<int64_t> left(rows_.size());
  std::ranges::transform(rows_, left.begin(), [](const Row& row) { return row.prompt->length - row.computed; });
  return left;
}

// Stops once at most `left_over` tokens are missing.
void LockstepBatch::prefill_up_to(const OpCaller& op, std::span<const int64_t> ends, int64_t left_over) {
  while (true) {
    Launch step{.makes_logits = false};
    int64_t missing = 0;
    for (int64_t row = 0; row < size(); ++row) {
      const int64_t wanted = ends[row] - rows_[row].computed;
      const int64_t count = std::min(wanted, *options_.max_step_tokens - missing);
      if (count > 0) step.chunks.push_back({row, count});
      missing += wanted;
    }
    if (missing <= left_over) return;
    // The inputs of the step before last are about to be overwritten.
    if (launches_ > 1) memory_.stream().wait();
    launch(op, step);
  }
}

void LockstepBatch::finish_prefill(const OpCaller& op, const States& states) {
  Launch step{.states = states};
  for (int64_t row = 0; row < size(); ++row)
    step.chunks.push_back({row, rows_[row].prompt->length - rows_[row].computed});
  // This step, and the first decoding one, overwrite the inputs of the two before.
  if (launches_ > 0) memory_.stream().wait();
  launch(op, step);
}

void LockstepBatch::decode(const OpCaller& op, std::span<const int64_t> rows, std::span<const int32_t> tokens,
                           const TensorView& previous, const std::optional<TensorView>& parents, const States& states) {
  Launch step{.states = states, .tokens = tokens, .previous = previous, .parents = parents};
  for (const int64_t row : rows) step.chunks.push_back({row, 1});
  launch(op, step);
}

void LockstepBatch::inherit(std::span<const int32_t> parents) {
  std::vector<Row> children;
  for (size_t row = 0; row < own_pages_.size(); ++row) {
    Row& child = children.emplace_back(rows_[parents[row]]);
    child.pages.resize(child.computed++ / pool_.page_size());
    for (const PageId page : child.pages) pool_.retain(page);
    child.pages.push_back(own_pages_[row]);
  }
  for (int64_t row = 0; row < size(); ++row) drop(row);
  rows_ = std::move(children);
  own_pages_.clear();
}

void LockstepBatch::drop(int64_t row) {
  for (Row& own = rows_[row]; own.released < std::ssize(own.pages); ++own.released)
    pool_.release(own.pages[own.released]);
}

void LockstepBatch::take_pages(int64_t count, std::vector<PageId>& pages) {
  const int64_t wanted = std::ssize(pages) + count;
  if (count > 0) pool_.take(count, pages);
  if (std::ssize(pages) < wanted)
    throw runtime::CallError(OPSMITH_OUT_OF_MEMORY, "the KV cache cannot grow: " + cache_.failure());
}

void LockstepBatch::launch(const OpCaller& op, const Launch& step) {
  const int64_t sequences = std::ssize(step.chunks);
  if (step.parents) take_pages(sequences, own_pages_);
  for (int64_t index = 0; index < sequences && !step.parents; ++index) {
    Row& row = rows_[step.chunks[index].row];
    const int64_t length = row.computed + step.chunks[index].count;
    take_pages(pages_needed(length, pool_.page_size(), 0) - std::ssize(row.pages), row.pages);
  }

  const Inputs inputs(step, rows_, pool_.page_size());
  const int64_t tokens = inputs.token_count;
  const int64_t floats =
      std::get<int64_t>(op.call("forward_workspace_size", model_.handle.get(), tokens, inputs.rows.rows));
  GenerationMemory::Block for_prompts;
  GenerationMemory::Block& workspace = tokens == sequences ? memory_.workspace : for_prompts;
  memory_.reserve(workspace, floats * size_of(Type::kFloat32));
  const runtime::Buffer embeddings = step.tokens.empty() ? gather_embeddings(step, tokens) : nullptr;
  GenerationMemory::Block& block = memory_.step_inputs[launches_++ % memory_.step_inputs.size()];
  memory_.reserve_with_twin(block, inputs.layout.bytes());
  write(step, inputs, block.host.get());
  memory_.upload(block, inputs.layout.bytes());

  const auto input = [&](const Region& region) { return region.tensor_in(block.device.get()); };
  if (step.parents) {
    op.call("fork_pages", cache_.tensor(), *step.parents, input(inputs.pasts), input(inputs.parent_table),
            input(inputs.page_table));
  }
  const runtime::OwnedHandle batch =
      op.make("batch", input(inputs.query_starts), input(inputs.lengths), input(inputs.page_table),
              tokens == sequences ? sequences : int64_t{0}, inputs.max_queries, inputs.max_length);
  const runtime::OwnedHandle given = op.make(
      "inputs", input(inputs.tokens), step.previous,
      OpCaller::optional_view(embeddings.get(), Type::kFloat32, {tokens, model_.width}), input(inputs.positions),
      OpCaller::optional_view(plan_.frequencies, Type::kFloat32, {plan_.rope_pairs}), plan_.amplitude);
  const auto path = std::get<int64_t>(
      op.call("forward_with_states", model_.handle.get(), &given, &batch, cache_.tensor(), input(inputs.rows),
              OpCaller::view(plan_.logits, plan_.logits_type, {inputs.rows.rows, model_.vocabulary}),
              OpCaller::Handles{}, OpCaller::view(workspace.device.get(), Type::kFloat32, {floats}),
              OpCaller::optional_view(step.states.hidden, step.states.hidden_type, {tokens, model_.width}),
              OpCaller::optional_view(step.states.block_inputs, model_.type, {model_.layers, tokens, model_.width})));

  if (std::ssize(steps_) <= path) steps_.resize(path + 1);
  ++steps_[path];
  if (step.parents) return;
  for (const Chunk& chunk : step.chunks) advance(chunk);
}

void LockstepBatch::write(const Launch& step, const Inputs& inputs, std::byte* buffer) const {
  const int64_t width = inputs.page_table.columns;
  std::fill_n(inputs.page_table.in<int32_t>(buffer), inputs.page_table.rows * width, 0);
  auto* positions = inputs.positions.in<int64_t>(buffer);
  int32_t token = 0;
  for (int64_t index = 0; index < std::ssize(step.chunks); ++index) {
    const Row& row = rows_[step.chunks[index].row];
    const Prompt& prompt = *row.prompt;
    const int64_t end = row.computed + step.chunks[index].count;
    inputs.query_starts.in<int32_t>(buffer)[index] = token;
    inputs.lengths.in<int32_t>(buffer)[index] = static_cast<int32_t>(end);
    for (int64_t position = row.computed; position < end; ++position, ++token) {
      const bool is_new = position >= prompt.length;
      inputs.tokens.in<int32_t>(buffer)[token] = is_new              ? step.tokens[index]
                                                 : prompt.embeddings ? kEmbeddedToken
                                                                     : prompt.tokens[position];
      positions[token] = positions[inputs.token_count + token] = position;
      if (prompt.next_position)
        positions[inputs.token_count + token] = is_new ? *prompt.next_position + position - prompt.length : -1;
    }
    if (step.makes_logits) inputs.rows.in<int32_t>(buffer)[index] = token - 1;
    std::ranges::copy(row.pages,
                      (step.parents ? inputs.parent_table : inputs.page_table).in<int32_t>(buffer) + index * width);
    if (!step.parents) continue;
    inputs.pasts.in<int32_t>(buffer)[index] = static_cast<int32_t>(row.computed);
    inputs.page_table.in<int32_t>(buffer)[index * width + row.computed / pool_.page_size()] = own_pages_[index];
  }
  inputs.query_starts.in<int32_t>(buffer)[step.chunks.size()] = token;
}

// Null if the step's prompts are all tokens.
runtime::Buffer LockstepBatch::gather_embeddings(const Launch& step, int64_t tokens) {
  const int64_t token_bytes = model_.width * size_of(Type::kFloat32);
  runtime::Buffer gathered;
  int64_t token = 0;
  for (const Chunk& chunk : step.chunks) {
    if (const Row& row = rows_[chunk.row]; row.prompt->embeddings != nullptr) {
      if (!gathered) gathered = memory_.allocator().allocate(tokens * token_bytes);
      memory_.stream().copy(gathered.get() + token * token_bytes, row.prompt->embeddings + row.computed * model_.width,
                            chunk.count * token_bytes);
    }
    token += chunk.count;
  }
  return gathered;
}

void LockstepBatch::advance(const Chunk& chunk) {
  Row& row = rows_[chunk.row];
  row.computed += chunk.count;
  if (model_.window == 0 || plan_.keeps_pages || plan_.beams) return;
  const int64_t first_kept = std::max<int64_t>(row.computed + 1 - model_.window, 0) / pool_.page_size();
  for (; row.released < first_kept; ++row.released) pool_.release(std::exchange(row.pages[row.released], 0));
}

}  // namespace opsmith::engine
