#include "engine/step_inputs.hpp"

#include <algorithm>
#include <array>
#include <span>

namespace opsmith::engine {
namespace {

using TokenList = std::span<const int32_t>;

// A pending token is penalized as well.
std::array<TokenList, 2> penalized_tokens(const Sequence& sequence) {
  const Request& request = *sequence.request;
  if (request.params.repetition_penalty == 1) return {};
  return {request.tokens, sequence.generated};
}

bool penalizes_pending(const Sequence& sequence) {
  return sequence.pending > 0 && sequence.request->params.repetition_penalty != 1;
}

std::array<TokenList, 2> forbidden_tokens(const Sequence& sequence, const Model& model) {
  const SamplingParams& params = sequence.request->params;
  if (sequence.sampled() >= params.min_tokens) return {};
  return {model.eos_tokens, params.stop_token_ids};
}

int64_t count_marks(const Sequence& sequence, const Model& model) {
  int64_t count = penalizes_pending(sequence) ? 1 : 0;
  for (const TokenList list : penalized_tokens(sequence)) count += std::ssize(list);
  for (const TokenList list : forbidden_tokens(sequence, model)) count += std::ssize(list);
  return count;
}

// The length whose RoPE frequencies a token has.
int64_t rope_length(const Sequence& sequence, int64_t index, const Model& model) {
  const int64_t restart = sequence.length() >= model.restart_length() ? model.restart_length() : 0;
  return std::max({index + 1, sequence.prompt_length, restart});
}

}  // namespace

TensorView Region::tensor_in(std::byte* buffer) const {
  if (columns == 0) return OpCaller::view(buffer + offset, type, {rows});
  return OpCaller::view(buffer + offset, type, {rows, columns});
}

std::optional<TensorView> Region::optional_tensor_in(std::byte* buffer) const {
  return rows > 0 ? std::optional(tensor_in(buffer)) : std::nullopt;
}

Region BufferLayout::add(Type type, int64_t rows, int64_t columns) {
  const Region region{bytes_, type, rows, columns};
  const int64_t size = rows * std::max<int64_t>(columns, 1) * size_of(type);
  bytes_ += (size + alignment_ - 1) / alignment_ * alignment_;
  return region;
}

StepInputs::StepInputs(const Step& step, const Model& model) : step_(step), model_(model) {
  int64_t table_width = 0;
  int64_t mark_count = 0;
  bool embeds = false;
  bool scales_rope = false;
  for (const Chunk& chunk : step.chunks) {
    const Sequence& sequence = *chunk.sequence;
    const int64_t end = chunk.start + chunk.count;
    max_queries = std::max(max_queries, chunk.count);
    max_length = std::max(max_length, end);
    table_width = std::max<int64_t>(table_width, std::ssize(sequence.pages));
    embeds |= sequence.token(chunk.start) == kEmbeddedToken;
    scales_rope |= model.rope && rope_length(sequence, end - 1, model) >= model.rope->steady_below();
    if (!chunk.samples) continue;
    mark_count += count_marks(sequence, model);
    logprobs = std::max(logprobs, sequence.request->params.logprobs);
  }
  if (logprobs) logprobs = std::min(*logprobs, model.vocabulary);

  const int64_t sequences = std::ssize(step.chunks);
  BufferLayout layout(64);
  query_starts = layout.add(Type::kInt32, sequences + 1);
  lengths = layout.add(Type::kInt32, sequences);
  tokens = layout.add(Type::kInt32, step.tokens);
  positions = layout.add(Type::kInt64, step.tokens);
  rows = layout.add(Type::kInt32, step.rows);
  settings = layout.add(Type::kFloat64, step.rows, 5);
  streams = layout.add(Type::kInt64, step.rows, 2);
  mark_starts = layout.add(Type::kInt32, mark_count > 0 ? 2 * step.rows + 1 : 0);
  if (model.rope) {
    frequencies = scales_rope ? layout.add(Type::kFloat32, step.tokens, model.rope->pairs())
                              : layout.add(Type::kFloat32, model.rope->pairs());
  }
  page_table = layout.add(Type::kInt32, sequences, table_width);
  marks = layout.add(Type::kInt32, mark_count);
  embeddings = layout.add(Type::kFloat32, embeds ? step.tokens : 0, model.width);
  bytes_ = layout.bytes();
}

void StepInputs::write(std::byte* buffer) const {
  write_batch(buffer);
  write_tokens(buffer);
  if (frequencies.rows > 0) write_frequencies(buffer);
  write_sampling(buffer);
  if (marks.rows > 0) write_marks(buffer);
}

void StepInputs::write_batch(std::byte* buffer) const {
  auto* start = query_starts.in<int32_t>(buffer);
  auto* length = lengths.in<int32_t>(buffer);
  auto* row = rows.in<int32_t>(buffer);
  auto* table = page_table.in<int32_t>(buffer);
  int32_t queries = 0;
  for (const Chunk& chunk : step_.chunks) {
    *start++ = queries;
    queries += static_cast<int32_t>(chunk.count);
    *length++ = static_cast<int32_t>(chunk.start + chunk.count);
    if (chunk.samples) *row++ = queries - 1;
    std::fill(std::ranges::copy(chunk.sequence->pages, table).out, table + page_table.columns, 0);
    table += page_table.columns;
  }
  *start = queries;
}

void StepInputs::write_tokens(std::byte* buffer) const {
  auto* token = tokens.in<int32_t>(buffer);
  auto* position = positions.in<int64_t>(buffer);
  int64_t row = 0;
  for (const Chunk& chunk : step_.chunks) {
    const Request& request = *chunk.sequence->request;
    for (int64_t index = chunk.start; index < chunk.start + chunk.count; ++index, ++row) {
      token[row] = chunk.sequence->token(index);
      position[row] = index;
      if (token[row] != kEmbeddedToken) continue;
      std::copy_n(&request.embeddings[index * model_.width], model_.width,
                  embeddings.in<float>(buffer) + row * model_.width);
    }
  }
}

void StepInputs::write_frequencies(std::byte* buffer) const {
  auto* out = frequencies.in<float>(buffer);
  int64_t length = 0;
  std::vector<float> values = model_.rope->frequencies(length);
  if (frequencies.columns == 0) {
    std::ranges::copy(values, out);
    return;
  }
  for (const Chunk& chunk : step_.chunks) {
    for (int64_t index = chunk.start; index < chunk.start + chunk.count; ++index) {
      if (const int64_t own = rope_length(*chunk.sequence, index, model_); own != length) {
        length = own;
        values = model_.rope->frequencies(length);
      }
      out = std::ranges::copy(values, out).out;
    }
  }
}

void StepInputs::write_sampling(std::byte* buffer) const {
  constexpr double kGreedyBelow = 1e-5;  // vLLM's rule
  auto* setting = settings.in<double>(buffer);
  auto* stream = streams.in<int64_t>(buffer);
  for (const Chunk& chunk : step_.chunks) {
    if (!chunk.samples) continue;
    const Sequence& sequence = *chunk.sequence;
    const SamplingParams& params = sequence.request->params;
    *setting++ = params.temperature < kGreedyBelow ? 0 : params.temperature;
    *setting++ = params.top_k > 0 && params.top_k < model_.vocabulary ? static_cast<double>(params.top_k) : 0;
    *setting++ = params.top_p;
    *setting++ = params.min_p;
    *setting++ = params.repetition_penalty;
    *stream++ = static_cast<int64_t>(sequence.seed);
    *stream++ = sequence.sampled();
  }
}

void StepInputs::write_marks(std::byte* buffer) const {
  auto* start = mark_starts.in<int32_t>(buffer);
  auto* const first = marks.in<int32_t>(buffer);
  int32_t* mark = first;
  *start++ = 0;
  for (const Chunk& chunk : step_.chunks) {
    if (!chunk.samples) continue;
    const Sequence& sequence = *chunk.sequence;
    for (const TokenList list : penalized_tokens(sequence)) mark = std::ranges::copy(list, mark).out;
    if (penalizes_pending(sequence)) *mark++ = sequence.token(sequence.known());
    *start++ = static_cast<int32_t>(mark - first);
    for (const TokenList list : forbidden_tokens(sequence, model_)) mark = std::ranges::copy(list, mark).out;
    *start++ = static_cast<int32_t>(mark - first);
  }
}

}  // namespace opsmith::engine
