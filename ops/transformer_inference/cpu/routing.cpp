// Sends tokens to their experts' slots, and adds up what comes back.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "backend.hpp"
#include "cpu/parallel.hpp"

namespace opsmith::inference {
namespace {

// A NaN comes first, as in torch.topk. It is then the maximum, and makes every weight NaN.
bool outranks(float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

// Writes a token's weights, and in place of its slots its experts.
void pick(const Routing& job, int64_t token) {
  const Routes& routes = job.routes;
  const float* logits = job.logits + token * routes.experts;
  int32_t* picks = routes.slots + token * routes.top_k;
  for (int32_t expert = 0; expert < routes.experts; ++expert) {
    int32_t place = std::min(expert, routes.top_k);
    for (; place > 0 && outranks(logits[expert], logits[picks[place - 1]]); --place) {
      if (place < routes.top_k) picks[place] = picks[place - 1];
    }
    if (place < routes.top_k) picks[place] = expert;
  }

  const auto mass_of = [&, largest = logits[picks[0]]](int32_t expert) { return std::exp(logits[expert] - largest); };
  const std::span weights(routes.weights + token * routes.top_k, static_cast<size_t>(routes.top_k));
  std::transform(picks, picks + routes.top_k, weights.begin(), mass_of);
  double total = job.normalizes ? std::accumulate(weights.begin(), weights.end(), 0.0) : 0.0;
  for (int32_t expert = 0; !job.normalizes && expert < routes.experts; ++expert) total += mass_of(expert);
  for (float& weight : weights) weight = static_cast<float>(weight / total);
}

// A counting sort, which keeps each expert's tokens in order.
void sort_by_expert(const Routes& routes) {
  const std::span slots(routes.slots, static_cast<size_t>(routes.tokens * routes.top_k));
  int64_t* next = routes.ends;
  std::fill_n(next, routes.experts, 0);
  for (const int32_t expert : slots) ++next[expert];
  std::exclusive_scan(next, next + routes.experts, next, int64_t{0});
  for (int32_t index = 0; int32_t& slot : slots) {
    slot = static_cast<int32_t>(next[slot]++);
    routes.slot_tokens[slot] = index++ / routes.top_k;
  }
}

constexpr int64_t kPieceColumns = 512;

void add_up(const CpuKernels& kernels, const WeightedSum& job, int64_t token, int64_t column) {
  const int64_t count = std::min(kPieceColumns, job.width - column);
  const int64_t place = token * job.width + column;
  float sums[kPieceColumns] = {};
  const auto add = [&](float weight, const float* row) {
    for (int64_t index = 0; index < count; ++index) sums[index] += weight * row[index];
  };
  if (job.residual != nullptr) std::copy_n(job.residual + place, count, sums);
  for (int64_t index = token * job.routes.top_k; index < (token + 1) * job.routes.top_k; ++index) {
    const Floats row = job.rows + (job.routes.slots[index] * job.width + column);
    float widened[kPieceColumns];
    if (row.type != Type::kFloat32) kernels.convert(row, {widened}, count);
    add(job.routes.weights[index], row.type == Type::kFloat32 ? row.as<float>() : widened);
  }
  if (job.shared != nullptr) add(1.0F / (1.0F + std::exp(-job.shared_gate[token])), job.shared + place);
  kernels.convert({sums}, job.out + place, count);
}

}  // namespace

void run(const Context& context, const Routing& job, float* /*workspace*/) {
  constexpr int64_t kCostOfLogit = 16;
  for_each(context, job.routes.tokens, kCostOfLogit * job.routes.experts, [&](int64_t token) { pick(job, token); });
  sort_by_expert(job.routes);
}

void run(const Context& context, const WeightedSum& job) {
  const Routes& routes = job.routes;
  const int64_t slots = routes.tokens * routes.top_k;
  for (int64_t index = 0; index < slots; ++index) {
    require(routes.slots[index] >= 0 && routes.slots[index] < slots, "slots[", index / routes.top_k, ", ",
            index % routes.top_k, "] is ", routes.slots[index], ", but there are ", slots, " rows");
  }
  const CpuKernels& kernels = kernels_for(context);
  const int64_t pieces = ceil_div(job.width, kPieceColumns);
  for_each(context, routes.tokens * pieces, routes.top_k * std::min(job.width, kPieceColumns),
           [&](int64_t index) { add_up(kernels, job, index / pieces, index % pieces * kPieceColumns); });
}

}  // namespace opsmith::inference
