// Cuts attention into spans of keys, so that a long context keeps every thread busy, and joins their results.
#include <algorithm>
#include <cmath>

#include "cpu/spreading.hpp"

namespace opsmith::inference {
namespace {

// The cuts depend on the sizes alone, so that the number of threads cannot change a result.
constexpr int64_t kMaxSpans = 192;
constexpr int64_t kFewestKeys = 64;

// A group is one token's query heads that share a key head. Each group's keys are cut into as many spans.
class Spans {
 public:
  Spans(const Attention& job, const Batch& batch, float* scratch)
      : job_(job),
        batch_(batch),
        most_keys_(batch.max_length - batch.first_visible(batch.max_length - 1, job.scoring.window)),
        cuts_(std::max<int64_t>(std::min(kMaxSpans / groups(), most_keys_ / kFewestKeys), 1)),
        means_(scratch),
        softmaxes_(reinterpret_cast<Softmax*>(scratch + kMaxSpans * group_width())) {}

  int64_t groups() const { return job_.tokens * job_.heads.keys; }
  int64_t group_width() const { return job_.heads.group() * job_.heads.size; }
  int64_t per_group() const { return cuts_; }
  int64_t cost() const { return 2 * ceil_div(most_keys_, cuts_) * group_width(); }

  Span at(int64_t index) const {
    Span span = whole(index / cuts_);
    if (cuts_ == 1) return span;
    const int64_t keys = span.end - span.begin;
    span.end = span.begin + static_cast<int32_t>(keys * (index % cuts_ + 1) / cuts_);
    span.begin += static_cast<int32_t>(keys * (index % cuts_) / cuts_);
    span.out = means_ + index * group_width();
    span.softmaxes = softmaxes_ + index * job_.heads.group();
    return span;
  }

  void join(int64_t group) const {
    const int64_t heads = job_.heads.group();
    const int64_t size = job_.heads.size;
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t first = group * cuts_ * heads + head;
      const int64_t end = first + cuts_ * heads;
      Softmax all;
      for (int64_t part = first; part < end; part += heads)
        all.largest = std::max(all.largest, softmaxes_[part].largest);
      float* out = whole(group).out + head * size;
      std::fill_n(out, size, 0.0F);
      for (int64_t part = first; part < end; part += heads) {
        const float weight = softmaxes_[part].total * std::exp(softmaxes_[part].largest - all.largest);
        all.total += weight;
        for (int64_t index = 0; index < size; ++index) out[index] += weight * means_[part * size + index];
      }
      const float share = weighted_mean(1, all.total);
      for (int64_t index = 0; index < size; ++index) out[index] *= share;
    }
  }

 private:
  Span whole(int64_t group) const {
    const auto token = static_cast<int32_t>(group % job_.tokens);
    const int64_t key_head = group / job_.tokens;
    const int32_t sequence = batch_.sequence_of(token);
    const int32_t position = batch_.past(sequence) + token - batch_.first_token(sequence);
    float* out = job_.out.as<float>() + token * job_.heads.width() + key_head * group_width();
    return {
        sequence, token, key_head, batch_.first_visible(position, job_.scoring.window), batch_.end_of_visible(position),
        out};
  }

  const Attention& job_;
  const Batch& batch_;
  int64_t most_keys_;
  int64_t cuts_;
  float* means_;
  Softmax* softmaxes_;
};

}  // namespace

int64_t attention_scratch(const Heads& heads) {
  return kMaxSpans * heads.group() * (heads.size + int64_t{sizeof(Softmax) / sizeof(float)});
}

void attend(const Context& context, const Attention& job, const Batch& batch, float* scratch) {
  const CpuKernels& kernels = kernels_for(context);
  const Spans spans(job, batch, scratch);
  for_each(context, job.tokens, job.heads.qkv_width(),
           [&](int64_t token) { kernels.append(job, batch, static_cast<int32_t>(token)); });
  for_each(context, spans.groups() * spans.per_group(), spans.cost(),
           [&](int64_t index) { kernels.attend(job, batch, spans.at(index)); });
  if (spans.per_group() > 1)
    for_each(context, spans.groups(), spans.per_group() * spans.group_width(),
             [&](int64_t group) { spans.join(group); });
}

}  // namespace opsmith::inference
