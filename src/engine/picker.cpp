#include "engine/picker.hpp"

#include <algorithm>
#include <array>
#include <variant>

#include "engine/beam_search.hpp"

namespace opsmith::engine {
namespace {

// One stage's arguments of the op's `sampling`.
class StageInputs {
 public:
  StageInputs(const Rules& rules, int64_t step, std::span<const int64_t> rows,
              std::span<const std::vector<int32_t>> penalized, BufferLayout& layout)
      : rules_(rules), rows_(rows), penalized_(penalized) {
    for (const Ban& ban : rules.bans) {
      if (step >= ban.first && step < ban.end) banned_.insert(banned_.end(), ban.tokens.begin(), ban.tokens.end());
    }
    int64_t count = 0;
    for (const int64_t row : rows) count += std::ssize(penalized_in(row)) + std::ssize(banned_);
    settings = layout.add(Type::kFloat64, std::ssize(rows), 5);
    mark_starts = layout.add(Type::kInt32, count > 0 ? 2 * std::ssize(rows) + 1 : 0);
    marks = layout.add(Type::kInt32, count);
  }

  void write(std::byte* buffer, bool takes_the_best) const {
    const std::array values = {takes_the_best ? 0 : rules_.temperature, static_cast<double>(rules_.top_k), rules_.top_p,
                               rules_.min_p, rules_.repetition_penalty};
    for (size_t index = 0; index < rows_.size(); ++index)
      std::ranges::copy(values, settings.in<double>(buffer) + index * values.size());
    if (marks.rows == 0) return;
    auto* start = mark_starts.in<int32_t>(buffer);
    *start = 0;
    for (const int64_t row : rows_) {
      for (const std::span<const int32_t> list : {penalized_in(row), std::span(banned_)}) {
        std::ranges::copy(list, marks.in<int32_t>(buffer) + *start);
        start[1] = *start + static_cast<int32_t>(list.size());
        ++start;
      }
    }
  }

  Region settings, mark_starts, marks;

 private:
  std::span<const int32_t> penalized_in(int64_t row) const {
    return rules_.repetition_penalty == 1 ? std::span<const int32_t>() : penalized_[row];
  }

  const Rules& rules_;
  std::span<const int64_t> rows_;
  std::span<const std::vector<int32_t>> penalized_;
  std::vector<int32_t> banned_;
};

}  // namespace

void Picker::launch(const OpCaller& op, int64_t step, std::span<const int64_t> rows,
                    std::span<const std::vector<int32_t>> penalized, std::span<const float> beam_scores) {
  const int64_t count = std::ssize(rows);
  const int64_t vocabulary = model_.vocabulary;
  const size_t filters = plan_.stages.size() - (plan_.beams ? 0 : 1);
  BufferLayout layout(64);
  std::vector<StageInputs> stages;
  stages.reserve(plan_.stages.size());
  for (const Rules& rules : plan_.stages) stages.emplace_back(rules, step, rows, penalized, layout);
  const Region streams = layout.add(Type::kInt64, count, 2);
  const Region sums =
      layout.add(Type::kFloat32, plan_.beams ? count / plan_.beams->count : 0, plan_.beams ? plan_.beams->count : 0);
  const Region stops = layout.add(Type::kInt32, plan_.beams ? std::ssize(plan_.stop_tokens) : 0);

  const int64_t scratch_floats = std::get<int64_t>(op.call("sampling_scratch_size", count, vocabulary));
  memory_.reserve(scratch_, scratch_floats * size_of(Type::kFloat32));
  if (filters > 0) memory_.reserve(filtered_, count * vocabulary * size_of(Type::kFloat32));
  const int64_t result_bytes = place_results(count);
  memory_.reserve_with_twin(memory_.pick_inputs, layout.bytes());
  std::byte* const host = memory_.pick_inputs.host.get();
  for (size_t index = 0; index < stages.size(); ++index)
    stages[index].write(host, index == filters && plan_.noise == nullptr);
  for (int64_t index = 0; index < count; ++index) std::fill_n(streams.in<int64_t>(host) + 2 * index, 2, rows[index]);
  std::ranges::copy(beam_scores, sums.in<float>(host));
  std::copy_n(plan_.stop_tokens.begin(), stops.rows, stops.in<int32_t>(host));
  memory_.upload(memory_.pick_inputs, layout.bytes());

  std::byte* const inputs = memory_.pick_inputs.device.get();
  std::byte* const results = memory_.picks.device.get();
  const auto noise = OpCaller::optional_view(plan_.noise, Type::kFloat32, {std::ssize(penalized), vocabulary});
  TensorView scores = plan_.scores != nullptr ? OpCaller::view(plan_.scores, Type::kFloat32, {count, vocabulary})
                                              : OpCaller::view(plan_.logits, plan_.logits_type, {count, vocabulary});
  for (size_t index = 0; index < stages.size(); ++index) {
    const StageInputs& stage = stages[index];
    const runtime::OwnedHandle sampling =
        op.make("sampling", stage.settings.tensor_in(inputs), streams.tensor_in(inputs), noise,
                stage.mark_starts.optional_tensor_in(inputs), stage.marks.optional_tensor_in(inputs), std::nullopt,
                plan_.stable_sort, OpCaller::view(scratch_.device.get(), Type::kFloat32, {scratch_floats}),
                picks_.tensor_in(results), std::nullopt, std::nullopt);
    if (index == filters) {
      op.call("sample_logits", &sampling, scores);
    } else {
      const TensorView filtered = OpCaller::view(filtered_.device.get(), Type::kFloat32, {count, vocabulary});
      const bool normalizes = plan_.beams && plan_.scores == nullptr;
      op.call("filter_logits", &sampling, scores, normalizes, plan_.stages[index].min_kept, filtered);
      scores = filtered;
    }
  }
  if (plan_.beams) {
    op.call("extend_beams", scores, sums.tensor_in(inputs), noise, stops.optional_tensor_in(inputs),
            candidates_.tensor_in(results), totals_.tensor_in(results), picks_.tensor_in(results));
  }
  done_ = memory_.download(memory_.picks, result_bytes);
}

TensorView Picker::line(int64_t index) const {
  return OpCaller::view(picks_.in<int32_t>(memory_.picks.device.get()) + index * picks_.columns, Type::kInt32,
                        {picks_.columns});
}

int64_t Picker::place_results(int64_t rows) {
  BufferLayout layout(64);
  picks_ = layout.add(Type::kInt32, 3, rows);
  if (plan_.beams) {
    candidates_ = layout.add(Type::kInt32, rows / plan_.beams->count, BeamSearch::candidates_for(plan_));
    totals_ = layout.add(Type::kFloat32, candidates_.rows, candidates_.columns);
  }
  memory_.reserve_with_twin(memory_.picks, layout.bytes());
  return layout.bytes();
}

}  // namespace opsmith::engine
