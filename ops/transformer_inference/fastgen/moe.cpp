// FastGen's three steps around its experts' products, over the engine's Routing and WeightedSum.
#include "expert_description.hpp"
#include "fastgen/arguments.hpp"
#include "fastgen/backend.hpp"
#include "fastgen/functions.hpp"

namespace opsmith::inference::fastgen {
namespace {

// Only the sizes, from `counts`, [experts], and a tensor of [tokens, top_k].
Routes routes_for(const Tensor& counts, const Tensor& picks) {
  const int32_t experts = expert_count(counts.count());
  return {row_count(picks.has_shape({kAnySize, kAnySize})), experts, top_k_of(picks.size(1), experts)};
}

float* scores_in(const Tensor& scores) { return scores.has_type(Type::kFloat32).is_contiguous().data<float>(); }

}  // namespace

int64_t gate(const Context& context, const Tensor& counts, const Tensor& scores, const Tensor& assignments,
             const Tensor& offsets, const Tensor& logits, const Tensor& batch, const Tensor& workspace) {
  Routes routes = routes_for(counts, scores);
  const Rows given = rows_in(logits.has_shape({routes.tokens, routes.experts}));
  if (routes.tokens == 0) return 0;
  Workspace room(workspace);
  auto* own = room.take<float>(routing_workspace(routes.tokens, routes.experts, routes.top_k));
  auto* wide = room.take<float>(logits.count());
  routes.weights = scores_in(scores);
  routes.slots = room.take<int32_t>(scores.count());
  routes.slot_tokens = room.take<int32_t>(scores.count());
  routes.ends = room.take<int64_t>(routes.experts);
  const Counts counting{routes, int32_of(batch, {2}), int32_of(counts, {routes.experts})};
  const Picks picks{routes, counting.batch, counting.counts, int32_of(assignments, {routes.tokens, routes.top_k}),
                    int32_of(offsets, {routes.tokens, routes.top_k})};
  if (!room.is_given()) return room.floats();
  for_each_element(context, routes.tokens, routes.experts, Copy{given, {{wide}, routes.experts}});
  run(context, Routing{wide, false, routes}, own);
  for_each_element(context, routes.tokens, routes.top_k, picks);
  for_each_element(context, 1, routes.experts, counting);
  return room.floats();
}

void scatter(const Context& context, const Tensor& out, const Tensor& ends, const Tensor& slots, const Tensor& x,
             const Tensor& counts, const Tensor& assignments, const Tensor& offsets) {
  Routes routes = routes_for(counts, assignments);
  routes.slots = int32_of(slots, {routes.tokens, routes.top_k});
  routes.ends = int64_of(ends, routes.experts);
  const int64_t width = axis_of(x.has_shape({routes.tokens, kAnySize}), 1);
  const Scatter job{rows_in(x),
                    int32_of(assignments, {routes.tokens, routes.top_k}),
                    int32_of(offsets, {routes.tokens, routes.top_k}),
                    routes,
                    rows_in(out.has_shape({slots.count(), width})),
                    slots.count()};
  if (routes.tokens > 0) require_apart(out, x);
  for_each_element(context, 1, routes.experts, Ends{int32_of(counts, {routes.experts}), routes.ends});
  if (routes.tokens > 0) for_each_element(context, routes.tokens, width, job);
}

int64_t gather(const Context& context, const Tensor& out, const Tensor& rows, const Tensor& scores, const Tensor& slots,
               const Tensor& counts, bool normalizes, const Tensor& workspace) {
  WeightedSum job;
  Routes& routes = job.routes = routes_for(counts, scores);
  job.out = floats_of(out.has_shape({routes.tokens, kAnySize}));
  job.width = axis_of(out, 1);
  job.rows = floats_of(rows.has_shape({scores.count(), job.width}));
  Workspace room(workspace);
  routes.weights = room.take<float>(scores.count());
  routes.slots = room.take<int32_t>(scores.count());
  const SumRoutes inputs{scores_in(scores), int32_of(slots, {routes.tokens, routes.top_k}), normalizes, routes,
                         int32_of(counts, {routes.experts})};
  if (!room.is_given()) return room.floats();
  if (routes.tokens > 0) require_apart(out, rows);
  for_each_element(context, 1, std::max<int64_t>(scores.count(), routes.experts), inputs);
  if (routes.tokens > 0) run(context, job);
  return room.floats();
}

}  // namespace opsmith::inference::fastgen
