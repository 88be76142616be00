#include "searcher.hpp"

#include <algorithm>
#include <bit>

#include "sampler.hpp"
#include "search.hpp"

namespace opsmith::inference {
namespace {

float* scores_apart_from(const Tensor& scores, const Tensor& logits, int64_t rows) {
  auto* data = elements_of<float>(scores, Type::kFloat32, {rows, axis_of(logits, 1)});
  require(rows == 0 || data != logits.data(), "scores must not be logits");
  return data;
}

void check_pages(const PageFork& job, int64_t pages) {
  for (int64_t row = 0; row < job.rows; ++row) {
    require(job.parents[row] >= 0 && job.parents[row] < job.rows, "parents[", row, "] is ", job.parents[row],
            ", but there are ", job.rows, " rows");
    require(job.pasts[row] >= 0 && job.full_pages(row) < job.table_width, "pasts[", row, "] is ", job.pasts[row],
            ", which leaves page_table no room for one more position");
    if (job.head_bytes(row) == 0) continue;
    const int32_t from = job.inherited(row, job.full_pages(row));
    const int32_t to = job.own_page(row);
    require(from != to && std::min(from, to) >= 0 && std::max(from, to) < pages, "row ", row, " would copy page ", from,
            " to page ", to, " of a cache of ", pages);
  }
}

}  // namespace

void guide(const Context& context, const Tensor& logits, double scale, bool normalizes, const Tensor& scores) {
  const int64_t rows = scores.has_shape({kAnySize, kAnySize}).size(0);
  const Guidance job{floats_of(logits.has_shape({2 * rows, kAnySize})),
                     rows,
                     axis_of(logits, 1),
                     static_cast<float>(scale),
                     normalizes,
                     scores_apart_from(scores, logits, rows)};
  if (rows > 0) run(context, job);
}

void filter_logits(const Context& context, const Part<Sampling>& sampling, const Tensor& logits, bool normalizes,
                   int64_t min_kept, const Tensor& scores) {
  require(min_kept >= 1, "min_kept must be at least 1, but is ", min_kept);
  const Sampling rules = sampling_for(sampling, context, logits);
  const Filter job{rules, normalizes, static_cast<int32_t>(std::min(min_kept, rules.vocabulary)),
                   scores_apart_from(scores, logits, rules.rows)};
  if (rules.rows > 0) run(context, job);
}

void extend_beams(const Context& context, const Tensor& scores, const Tensor& beam_scores, const Tensor& noise,
                  const Tensor& stop_tokens, const Tensor& candidates, const Tensor& totals, const Tensor& survivors) {
  BeamStep job;
  job.beam_scores = elements_of<float>(beam_scores, Type::kFloat32, {kAnySize, kAnySize});
  const int64_t groups = axis_of(beam_scores, 0);
  const int64_t beams = axis_of(beam_scores, 1);
  job.scores = elements_of<float>(scores, Type::kFloat32, {groups * beams, kAnySize});
  const int64_t vocabulary = axis_of(scores, 1);
  require(beams * vocabulary <= kLargestAxis, "a group's beams may have at most ", kLargestAxis, " scores in all");
  job.noise = elements_of<float>(noise, Type::kFloat32, {groups * beams, vocabulary});
  job.stop_tokens = elements_of<int32_t>(stop_tokens, Type::kInt32, {kAnySize});
  const int64_t stops = stop_tokens ? stop_tokens.count() : 0;
  job.candidates = elements_of<int32_t>(candidates, Type::kInt32, {groups, kAnySize});
  const int64_t count = candidates.size(1);
  require(count >= (1 + stops) * beams && count <= beams * vocabulary, "candidates must have from ",
          (1 + stops) * beams, " to ", beams * vocabulary, " columns, but has ", count);
  job.totals = elements_of<float>(totals, Type::kFloat32, {groups, count});
  job.survivors = elements_of<int32_t>(survivors, Type::kInt32, {3, groups * beams});
  job.stop_count = static_cast<int32_t>(stops);
  job.groups = static_cast<int32_t>(groups);
  job.beams = static_cast<int32_t>(beams);
  job.vocabulary = static_cast<int32_t>(vocabulary);
  job.count = static_cast<int32_t>(count);
  run(context, job);
}

void fork_pages(const Context& context, const Tensor& cache, const Tensor& parents, const Tensor& pasts,
                const Tensor& parent_table, const Tensor& page_table) {
  require_floats(cache.has_shape({kAnySize, 2, kAnySize, kAnySize, kAnySize, kAnySize}));
  const auto page_size = static_cast<uint64_t>(axis_of(cache, 4));
  require(std::has_single_bit(page_size) && cache.stride(4) == cache.size(5) && cache.stride(5) == 1,
          "a page must hold a power of two of positions, contiguous for each head");
  const int64_t rows = axis_of(parents, 0);
  require(rows <= kMaxHeads, "there may be at most ", kMaxHeads, " rows, but there are ", rows);
  const PageFork job{.cache = {{cache.data(), cache.type()},
                               cache.stride(0),
                               cache.stride(1),
                               cache.stride(2),
                               cache.stride(3),
                               cache.stride(4),
                               std::countr_zero(page_size)},
                     .halves = 2 * axis_of(cache, 0),
                     .heads = axis_of(cache, 3),
                     .head_size = axis_of(cache, 5),
                     .rows = rows,
                     .parents = elements_of<int32_t>(parents, Type::kInt32, {rows}),
                     .pasts = elements_of<int32_t>(pasts, Type::kInt32, {rows}),
                     .parent_table = elements_of<int32_t>(parent_table, Type::kInt32, {rows, kAnySize}),
                     .page_table = elements_of<int32_t>(page_table, Type::kInt32, {rows, parent_table.size(1)}),
                     .table_width = parent_table.size(1)};
  require(job.page_table != job.parent_table, "page_table must not be parent_table");
  if (context.device().type == OPSMITH_DEVICE_CPU) check_pages(job, cache.size(2));
  run(context, job);
}

}  // namespace opsmith::inference
