#include "expert_functions.hpp"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include "buffers.hpp"
#include "expert_description.hpp"

namespace opsmith::inference {
namespace {

using Tensors = std::initializer_list<const Tensor*>;

void require_count(int64_t count, const char* name, int64_t most) {
  require(count >= 0 && count <= most, "there must be 0 to ", most, " ", name, ", but there are ", count);
}

// No written tensor may overlap another, or one that is read. Any may be absent or empty.
void require_all_apart(Tensors written, Tensors read) {
  const auto has_memory = [](const Tensor* tensor) { return *tensor && tensor->count() > 0; };
  for (const Tensor* own : written) {
    for (const Tensors& others : {written, read}) {
      for (const Tensor* other : others) {
        if (other != own && has_memory(own) && has_memory(other)) require_apart(*own, *other);
      }
    }
  }
}

// A table of offsets lies on the device, so of separate matrices only the first is checked.
void require_apart(const Tensor& written, const ExpertMatrices& matrices) {
  for (int part = 0; part < matrices.first.count; ++part) {
    const Linear& first = matrices.first.parts[part];
    const int64_t to_last = (matrices.experts - 1) * matrices.strides[part].weight;
    require(are_apart(written, first.weight.as<char>() + std::min<int64_t>(to_last, 0),
                      std::abs(to_last) + first.rows * first.row_bytes()),
            written.name(), " must not overlap the weights");
  }
}

// All but the parts that are sorted by expert.
Routes picks_of(const Tensor& weights, const Tensor& slots, int64_t tokens, int32_t experts) {
  require_count(tokens, "tokens", kMaxStepTokens);
  auto* values = elements_of<float>(weights, Type::kFloat32, {tokens, kAnySize});
  const int32_t top_k = top_k_of(weights.size(1), experts);
  return {tokens, experts, top_k, values, elements_of<int32_t>(slots, Type::kInt32, {tokens, top_k})};
}

}  // namespace

int64_t route_workspace_size(const Context& /*context*/, const Tensor& logits, int64_t top_k) {
  const int64_t tokens = axis_of(logits.has_shape({kAnySize, kAnySize}), 0);
  require_count(tokens, "tokens", kMaxStepTokens);
  const int32_t experts = expert_count(logits.size(1));
  return routing_workspace(tokens, experts, top_k_of(top_k, experts));
}

void route(const Context& context, const Tensor& logits, bool normalizes, const Tensor& weights, const Tensor& slots,
           const Tensor& slot_tokens, const Tensor& ends, const Tensor& workspace) {
  Routing job{elements_of<float>(logits, Type::kFloat32, {kAnySize, kAnySize}), normalizes,
              picks_of(weights, slots, axis_of(logits, 0), expert_count(logits.size(1)))};
  Routes& routes = job.routes;
  routes.slot_tokens = elements_of<int32_t>(slot_tokens, Type::kInt32, {routes.tokens * routes.top_k});
  routes.ends = elements_of<int64_t>(ends, Type::kInt64, {routes.experts});
  float* room = workspace_of(workspace, routing_workspace(routes.tokens, routes.experts, routes.top_k));
  require_all_apart({&weights, &slots, &slot_tokens, &ends, &workspace}, {&logits});
  run(context, job, room);
}

int64_t grouped_gemm_workspace_size(const Context& context, const List<Part<ExpertMatrices>>& matrices, int64_t rows,
                                    int64_t slots) {
  require_count(rows, "rows", kLargestAxis);
  require_count(slots, "slots", kLargestAxis);
  const ExpertMatrices all = joined(context, matrices, "matrices");
  return rows == 0 || slots == 0 ? 0 : backend_workspace(all, rows, slots);
}

void grouped_gemm(const Context& context, const Tensor& x, const List<Part<Norm>>& norm,
                  const List<Part<ExpertMatrices>>& matrices, const char* activation, const Tensor& slot_tokens,
                  const Tensor& ends, const Tensor& out, const Tensor& workspace) {
  GroupedProjection job;
  job.matrices = joined(context, matrices, "matrices");
  const Linear& first = job.matrices.first.parts[0];
  job.x = floats_of(x.has_shape({kAnySize, first.columns}));
  job.x_rows = x.size(0);
  job.out = floats_of(out.has_shape({slot_tokens ? kAnySize : job.x_rows, first.rows}));
  job.slots = out.size(0);
  job.max_group = std::min(job.slots, job.x_rows);
  if (slot_tokens) job.slot_tokens = elements_of<int32_t>(slot_tokens, Type::kInt32, {job.slots});
  job.ends = elements_of<int64_t>(ends, Type::kInt64, {job.matrices.experts});
  job.activation = activation_named(activation);
  job.may_round_inputs = is_as_precise(first, out.type());
  require(norm.size() <= 1, "norm must hold no norm or one, but holds ", norm.size());
  if (norm.size() == 1) {
    job.norm = norm[0].on(context);
    require(job.norm.width == first.columns, "norm must have the width of x, ", first.columns);
    require(x.type() == Type::kFloat32, "x must be float32 beside a norm, but is ", name_of(x.type()));
  }
  float* room = workspace_of(workspace, grouped_gemm_workspace_size(context, matrices, job.x_rows, job.slots));
  if (job.slots == 0) return;
  require(job.x_rows > 0, "x must have a row for the slots to take");
  require_all_apart({&out, &workspace}, {&x, &slot_tokens, &ends});
  require_apart(out, job.matrices);
  run(context, job, room);
}

void weighted_sum(const Context& context, const Tensor& rows, const Tensor& weights, const Tensor& slots,
                  const Tensor& residual, const Tensor& shared, const Tensor& shared_gate, const Tensor& out) {
  WeightedSum job;
  job.out = floats_of(out.has_shape({kAnySize, kAnySize}));
  job.width = axis_of(out, 1);
  const int64_t tokens = out.size(0);
  job.routes = picks_of(weights, slots, tokens, kMaxExperts);
  job.rows = floats_of(rows.has_shape({tokens * job.routes.top_k, job.width}));
  if (residual) job.residual = elements_of<float>(residual, Type::kFloat32, {tokens, job.width});
  require(!shared == !shared_gate, "shared and shared_gate must both be tensors or both be None");
  if (shared) {
    job.shared = elements_of<float>(shared, Type::kFloat32, {tokens, job.width});
    job.shared_gate = elements_of<float>(shared_gate, Type::kFloat32, {tokens});
  }
  if (tokens == 0) return;
  require_all_apart({&out}, {&rows, &weights, &slots, &shared, &shared_gate});
  if (job.out != Floats{residual.data()}) require_all_apart({&out}, {&residual});
  run(context, job);
}

}  // namespace opsmith::inference
