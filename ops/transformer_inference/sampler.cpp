#include "sampler.hpp"

#include <limits>

namespace opsmith::inference {
namespace {

bool positive_and_finite(double value) {
  return value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
}

}  // namespace

template <bool StableSort>
Handle* make_sampler(const Context& context, const Tensor& seen, const Tensor& scratch, const Tensor& status,
                     const Tensor& stop_tokens, int64_t pad_token, double temperature, int64_t top_k, double top_p,
                     double repetition_penalty) {
  require(positive_and_finite(temperature), "temperature must be positive and finite, but is ", temperature);
  require(positive_and_finite(repetition_penalty), "repetition_penalty must be positive and finite, but is ",
          repetition_penalty);
  require(top_k >= 0, "top_k must not be negative, but is ", top_k);
  require(top_p >= 0 && top_p <= 1, "top_p must be from 0 to 1, but is ", top_p);
  Sampling job;
  job.scratch = scratch.has_type(Type::kFloat32).has_shape({kAnySize, 2, kAnySize}).is_contiguous().data<float>();
  job.sequences = axis_of(scratch, 0);
  job.vocabulary = axis_of(scratch, 2);
  job.seen = seen.has_type(Type::kBool).has_shape({job.sequences, job.vocabulary}).is_contiguous().data<uint8_t>();
  job.status = status.has_type(Type::kInt64).has_shape({job.sequences}).is_contiguous().data<int64_t>();
  job.stop_tokens = stop_tokens.has_type(Type::kInt64).has_shape({kAnySize}).is_contiguous().data<int64_t>();
  job.stop_count = stop_tokens.count();
  job.pad_token = pad_token;
  job.top_k = top_k == 0 || top_k > job.vocabulary ? job.vocabulary : top_k;
  job.tail_mass = static_cast<float>(1 - top_p);
  job.stable_sort = StableSort;
  job.temperature = Divisor::of(temperature);
  job.repetition_penalty = Divisor::of(repetition_penalty);
  return new Part(context, job);
}

template Handle* make_sampler<false>(const Context&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                     int64_t, double, int64_t, double, double);
template Handle* make_sampler<true>(const Context&, const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t,
                                    double, int64_t, double, double);

Sampling sampling_for(const Part<Sampling>& sampling, const Context& context, const Tensor& logits) {
  Sampling job = sampling.on(context);
  job.logits = floats_of(logits.has_shape({job.sequences, job.vocabulary}));
  return job;
}

void sample(const Context& context, const Part<Sampling>& sampler, const Tensor& logits, const Tensor& noise,
            bool forbid_stop, const Tensor& tokens) {
  Sampling job = sampling_for(sampler, context, logits);
  if (noise) job.noise = noise.has_type(Type::kFloat32).has_shape_of(logits).is_contiguous().data<float>();
  job.tokens = tokens.has_type(Type::kInt64).has_shape({job.sequences}).is_contiguous().data<int64_t>();
  job.forbid_stop = forbid_stop;
  run(context, job);
}

}  // namespace opsmith::inference
