#include "sampler.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace opsmith::inference {
namespace {

constexpr int64_t kSettingsColumns = sizeof(SamplingSettings) / sizeof(double);

bool positive_and_finite(double value) {
  return value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
}

void check_settings(const SamplingSettings& settings) {
  require(settings.temperature == 0 || positive_and_finite(settings.temperature),
          "temperature must be 0, or positive and finite, but is ", settings.temperature);
  require(positive_and_finite(settings.repetition_penalty), "repetition_penalty must be positive and finite, but is ",
          settings.repetition_penalty);
  require(settings.top_k >= 0 && settings.top_k == std::floor(settings.top_k),
          "top_k must be a whole number from 0 up, but is ", settings.top_k);
  require(settings.top_p >= 0 && settings.top_p <= 1, "top_p must be from 0 to 1, but is ", settings.top_p);
  require(std::abs(settings.min_p) <= 1, "min_p must be from -1 to 1, but is ", settings.min_p);
}

void check_marks(const Sampling& job) {
  const int32_t* starts = job.requests.mark_starts;
  if (starts == nullptr) return;
  const int32_t end = starts[2 * job.rows];
  require(starts[0] >= 0 && std::is_sorted(starts, starts + 2 * job.rows + 1) && end <= job.extents.marks,
          "mark_starts must not decrease, and must lie from 0 to the number of marks, ", job.extents.marks);
  for (int32_t index = starts[0]; index < end; ++index) {
    const int32_t mark = job.requests.marks[index];
    require(mark >= -job.extents.previous, "marks[", index, "] is ", mark, ", but previous holds ",
            job.extents.previous, " tokens");
  }
}

void check_values(const Sampling& job) {
  for (int64_t row = 0; row < job.rows; ++row) {
    const SamplingSettings& settings = job.requests.settings[row];
    check_settings(settings);
    const int64_t noise_row = job.requests.streams[2 * row];
    require(job.noise == nullptr || settings.temperature == 0 || (noise_row >= 0 && noise_row < job.extents.noise_rows),
            "streams[", row, ", 0] is ", noise_row, ", but noise has ", job.extents.noise_rows, " rows");
  }
  check_marks(job);
}

bool overlap(const int32_t* one, int64_t one_count, const int32_t* other, int64_t other_count) {
  const auto address = [](const int32_t* element) { return reinterpret_cast<uintptr_t>(element); };
  return std::max(address(one), address(other)) < std::min(address(one + one_count), address(other + other_count));
}

}  // namespace

int64_t sampling_scratch_size(const Context& /*context*/, int64_t rows, int64_t vocabulary) {
  require(rows >= 0 && rows <= kLargestAxis, "rows must be from 0 to ", kLargestAxis, ", but is ", rows);
  require(vocabulary >= 1 && vocabulary <= kLargestAxis, "vocabulary must be from 1 to ", kLargestAxis, ", but is ",
          vocabulary);
  return sampling_scratch_floats(rows, vocabulary);
}

Handle* make_sampling(const Context& context, const Tensor& settings, const Tensor& streams, const Tensor& noise,
                      const Tensor& mark_starts, const Tensor& marks, const Tensor& previous, bool stable_sort,
                      const Tensor& scratch, const Tensor& picks, const Tensor& top_tokens,
                      const Tensor& top_logprobs) {
  require(!mark_starts == !marks, "mark_starts and marks must be given together");
  require(!top_tokens == !top_logprobs, "top_tokens and top_logprobs must be given together");
  Sampling job;
  RowRequests& requests = job.requests;
  requests.settings = elements_of<SamplingSettings>(settings, Type::kFloat64, {kAnySize, kSettingsColumns});
  job.rows = settings.size(0);
  requests.streams = elements_of<int64_t>(streams, Type::kInt64, {job.rows, 2});
  requests.mark_starts = elements_of<int32_t>(mark_starts, Type::kInt32, {2 * job.rows + 1});
  requests.marks = elements_of<int32_t>(marks, Type::kInt32, {kAnySize});
  requests.previous = elements_of<int32_t>(previous, Type::kInt32, {kAnySize});
  requests.picks = elements_of<int32_t>(picks, Type::kInt32, {3, job.rows});
  requests.top_tokens = elements_of<int32_t>(top_tokens, Type::kInt32, {job.rows, kAnySize});
  if (top_tokens) {
    requests.top_count = top_tokens.size(1) - 1;
    require(requests.top_count >= 0 && requests.top_count <= kMaxLogprobs, "top_tokens must have from 1 to ",
            1 + kMaxLogprobs, " columns, but has ", top_tokens.size(1));
  }
  requests.top_logprobs = elements_of<float>(top_logprobs, Type::kFloat32, {job.rows, 1 + requests.top_count});
  job.noise = elements_of<float>(noise, Type::kFloat32, {kAnySize, kAnySize});
  job.scratch = scratch.has_type(Type::kFloat32).is_contiguous().data<float>();
  job.stable_sort = stable_sort;
  job.extents = {.scratch = scratch.count(),
                 .noise_rows = noise ? axis_of(noise, 0) : 0,
                 .noise_width = noise ? axis_of(noise, 1) : 0,
                 .marks = marks ? marks.count() : 0,
                 .previous = previous ? previous.count() : 0};
  require(!overlap(requests.previous, job.extents.previous, requests.picks, picks.count()),
          "previous must not share memory with picks");
  return new Part(context, job);
}

Sampling sampling_for(const Part<Sampling>& sampling, const Context& context, const Tensor& logits) {
  Sampling job = sampling.on(context);
  require(!job.is_generation(), "sampling must be a handle from sampling, but is one from sampler");
  job.logits = floats_of(logits.has_shape({job.rows, kAnySize}));
  job.vocabulary = axis_of(logits, 1);
  require(job.noise == nullptr || job.extents.noise_width == job.vocabulary, "noise must have ", job.vocabulary,
          " columns, as logits do, but has ", job.extents.noise_width);
  require(job.requests.top_count <= job.vocabulary, "top_tokens asks for the ", job.requests.top_count, " best of ",
          job.vocabulary, " tokens");
  const int64_t needed = sampling_scratch_floats(job.rows, job.vocabulary);
  require(job.extents.scratch >= needed, "scratch must hold ", needed, " floats, but holds ", job.extents.scratch);
  if (context.device().type == OPSMITH_DEVICE_CPU) check_values(job);
  job.extents = {};
  return job;
}

void sample_logits(const Context& context, const Part<Sampling>& sampling, const Tensor& logits) {
  const Sampling job = sampling_for(sampling, context, logits);
  if (job.rows > 0) run(context, job);
}

template <bool StableSort>
Handle* make_sampler(const Context& context, const Tensor& seen, const Tensor& scratch, const Tensor& status,
                     const Tensor& stop_tokens, int64_t pad_token, double temperature, int64_t top_k, double top_p,
                     double repetition_penalty) {
  require(positive_and_finite(temperature), "temperature must be positive and finite, but is ", temperature);
  Sampling job;
  Generation& generation = job.generation;
  generation.settings = {.temperature = temperature,
                         .top_k = static_cast<double>(top_k),
                         .top_p = top_p,
                         .repetition_penalty = repetition_penalty};
  check_settings(generation.settings);
  job.scratch = elements_of<float>(scratch, Type::kFloat32, {kAnySize, 2, kAnySize});
  job.rows = axis_of(scratch, 0);
  job.vocabulary = axis_of(scratch, 2);
  job.stable_sort = StableSort;
  generation.seen = elements_of<uint8_t>(seen, Type::kBool, {job.rows, job.vocabulary});
  generation.status = elements_of<int64_t>(status, Type::kInt64, {job.rows});
  generation.stop_tokens = elements_of<int64_t>(stop_tokens, Type::kInt64, {kAnySize});
  generation.stop_count = stop_tokens.count();
  generation.pad_token = pad_token;
  return new Part(context, job);
}

template Handle* make_sampler<false>(const Context&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                     int64_t, double, int64_t, double, double);
template Handle* make_sampler<true>(const Context&, const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t,
                                    double, int64_t, double, double);

void sample(const Context& context, const Part<Sampling>& sampler, const Tensor& logits, const Tensor& noise,
            bool forbid_stop, const Tensor& tokens) {
  Sampling job = sampler.on(context);
  require(job.is_generation(), "sampler must be a handle from sampler or stable_sampler, but is one from sampling");
  job.logits = floats_of(logits.has_shape({job.rows, job.vocabulary}));
  job.noise = elements_of<float>(noise, Type::kFloat32, {job.rows, job.vocabulary});
  job.generation.tokens = elements_of<int64_t>(tokens, Type::kInt64, {job.rows});
  job.generation.forbid_stop = forbid_stop;
  run(context, job);
}

}  // namespace opsmith::inference
