// Reads a step's jobs as the layers that the resident kernel fuses. The checks name every field of a job in a
// structured binding, so a new field does not compile until it is either refused here or taught to the kernel.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cuda/resident/program.cuh"

namespace opsmith::inference::resident {

// Points into the job list.
struct LayerJobs {
  const Projection* phases[kPhases];
  const Attention* attention;
};

// The kernel takes every layer's shapes, types and settings from the first.
class LayerMatcher {
 public:
  explicit LayerMatcher(const LayerJobs& first) : first_(first), vector_type_(first.phases[kQkv]->norm.weight.type) {}

  bool matches(const LayerJobs& layer) const {
    for (int phase = 0; phase < kPhases; ++phase) {
      if (!matches(*layer.phases[phase], phase)) return false;
    }
    [[maybe_unused]] const auto& [qkv, out, rope, batch, cache_layer, tokens, heads, scoring] = *layer.attention;
    [[maybe_unused]] const auto& [query_norm, key_norm, scale, window] = scoring;
    const Attention& usual = *first_.attention;
    return tokens == usual.tokens && rope == usual.rope && heads == usual.heads &&
           matches(query_norm, usual.scoring.query_norm) && matches(key_norm, usual.scoring.key_norm);
  }

 private:
  bool is_usual(Floats vector) const { return !vector || (vector.type == vector_type_ && is_aligned(vector.data, 16)); }

  bool matches(const Norm& norm, const Norm& usual) const {
    [[maybe_unused]] const auto& [weight, bias, width, epsilon, offset] = norm;
    return is_usual(weight) && is_usual(bias) && epsilon == usual.epsilon && norm.centres() == usual.centres() &&
           offset == 0;
  }

  bool matches(const Linear& linear, const Matrices& usual, int part) const {
    [[maybe_unused]] const auto& [weight, bias, rows, columns, coding, scales, column_major, has_zero_points,
                                  group_shift, input_order] = linear;
    const Linear& storage = first_.phases[kQkv]->matrices.parts[0];
    return linear.stored_as(storage) && column_major == storage.column_major && columns == usual.columns() &&
           rows == usual.parts[part].rows && has_whole_stages(linear) && input_order == nullptr && is_usual(bias);
  }

  bool matches(const Projection& job, int phase) const {
    // The kernel scales whatever it turns into float16.
    [[maybe_unused]] const auto& [matrices, norm, x, tokens, activation, residual, out, may_round_inputs,
                                  exceeds_float16, scale] = job;
    const auto& [parts, count, gated] = matrices;
    const Projection& usual = *first_.phases[phase];
    const bool is_known = phase == kUp ? count == (gated ? 2 : 1)
                                       : !gated && activation == Activation::kIdentity && (count == 1 || phase == kQkv);
    if (!is_known || tokens != first_.attention->tokens || static_cast<bool>(norm.weight) != has_norm(phase) ||
        !matches(norm, usual.norm) || count != usual.matrices.count || activation != usual.activation ||
        scale != (has_norm(phase) ? 1 : usual.scale)) {
      return false;
    }
    for (int part = 0; part < count; ++part) {
      if (!matches(parts[part], usual.matrices, part)) return false;
    }
    return true;
  }

  const LayerJobs& first_;
  Type vector_type_;
};

// Whether the jobs take the residual stream at `input` to the rows after it, each feeding the next.
inline bool is_chained(const LayerJobs& layer, float* input) {
  const auto& [qkv, output, up, down] = layer.phases;
  return qkv->x == Floats{input} && qkv->residual == nullptr && qkv->out == Floats{layer.attention->qkv} &&
         output->x == layer.attention->out && output->residual == input && up->x == output->out &&
         up->residual == nullptr && down->x == up->out && down->residual == output->out.data &&
         down->out == Floats{input + qkv->tokens * qkv->matrices.columns()};
}

// Empty unless the kernel computes just what these jobs do: any job, data flow or setting that it does not know is
// refused.
inline std::vector<LayerJobs> layers_of(std::span<const Job> jobs) {
  constexpr size_t kLayerJobs = kPhases + 1;
  if (jobs.size() % kLayerJobs != 0) return {};
  std::vector<LayerJobs> layers;
  for (; !jobs.empty(); jobs = jobs.subspan(kLayerJobs)) {
    const auto projection = [&](size_t index) { return std::get_if<Projection>(&jobs[index]); };
    const LayerJobs layer{{projection(0), projection(2), projection(3), projection(4)},
                          std::get_if<Attention>(&jobs[1])};
    if (layer.attention == nullptr || std::ranges::count(layer.phases, nullptr) > 0) return {};
    const Floats input = layers.empty() ? layer.phases[kQkv]->x : layers.back().phases[kDown]->out;
    layers.push_back(layer);
    if (!is_chained(layer, input.as<float>()) || !LayerMatcher(layers.front()).matches(layer)) return {};
  }
  return layers;
}

}  // namespace opsmith::inference::resident
