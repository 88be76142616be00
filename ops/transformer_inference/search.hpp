// The jobs that classifier-free guidance and beam search put between one step's head and the next step.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "batch.hpp"
#include "opsmith/op.hpp"
#include "sampling.hpp"

namespace opsmith::inference {

// Turns a row's logits into logprobs, with torch.log_softmax's two roundings. A default one changes nothing.
struct LogSoftmax {
  float best = 0;
  float log_total = 0;

  OPSMITH_INLINE float operator()(float logit) const { return logit - best - log_total; }
};

// scores = negative + scale * (positive - negative).
struct Guidance {
  Floats logits;  // [2 * rows, vocabulary]: the positive rows, then the negative ones
  int64_t rows = 0;
  int64_t vocabulary = 0;
  float scale = 1;
  bool normalizes = false;  // mixes logprobs
  float* scores = nullptr;

  OPSMITH_INLINE Floats positive(int64_t row) const { return logits + row * vocabulary; }
  OPSMITH_INLINE Floats negative(int64_t row) const { return positive(rows + row); }
  OPSMITH_INLINE float mix(float with, float without) const { return scale * (with - without) + without; }
};

// Applies a sampling's rules, and writes the scores where it would draw. A dropped token gets minus infinity, and
// equal scores are kept or dropped together.
struct Filter {
  Sampling sampling;
  bool normalizes = false;  // starts from logprobs
  int32_t min_kept = 1;
  float* scores = nullptr;
};

// Finds the best continuations of each group's beams, or with noise draws them without replacement. The best that do
// not end in a stop token become the new beams.
struct BeamStep {
  const float* scores = nullptr;       // [groups, beams * vocabulary], as is the optional noise
  const float* beam_scores = nullptr;  // [groups, beams], descending in each group
  const float* noise = nullptr;
  const int32_t* stop_tokens = nullptr;
  int32_t stop_count = 0;
  int32_t groups = 0;
  int32_t beams = 0;
  int32_t vocabulary = 0;
  int32_t count = 0;              // of candidates in a group
  int32_t* candidates = nullptr;  // [groups, count]: beam * vocabulary + token, in the order in which they were found
  float* totals = nullptr;        // [groups, count]
  int32_t* survivors = nullptr;   // [3, groups * beams]: the token, the parent's row, and which candidate it is

  OPSMITH_INLINE int32_t width() const { return beams * vocabulary; }

  OPSMITH_INLINE float total(int64_t group, int32_t beam, int32_t index) const {
    return scores[group * width() + index] + beam_scores[group * beams + beam];
  }

  // What candidates are ranked by. With noise it is the logarithm of torch.multinomial's probability over noise, less
  // the best beam's score, which would take the low bits.
  OPSMITH_INLINE float key(int64_t group, int32_t beam, int32_t index) const {
    const float own = total(group, beam, index);
    if (noise == nullptr) return own;
    return own - beam_scores[group * beams] - logf(fmaxf(noise[group * width() + index], FLT_MIN));
  }

  OPSMITH_INLINE void record(int64_t group, int32_t place, int32_t index) const {
    candidates[group * count + place] = index;
    totals[group * count + place] = total(group, index / vocabulary, index);
  }

  OPSMITH_INLINE bool stops(int32_t candidate) const {
    bool found = false;
    for (int32_t index = 0; index < stop_count; ++index) found |= stop_tokens[index] == candidate % vocabulary;
    return found;
  }

  // Once all of a group's are recorded, makes the candidate at `place` a beam if it is among the best that go on.
  OPSMITH_INLINE void admit(int64_t group, int32_t place) const {
    const int32_t* own = candidates + group * count;
    if (stops(own[place])) return;
    // NaN comes last, so that every beam gets a candidate.
    const auto total_at = [&](int32_t at) { return fmaxf(totals[group * count + at], -INFINITY); };
    int32_t rank = 0;
    for (int32_t other = 0; other < count; ++other) {
      const bool is_before = total_at(other) > total_at(place) || (total_at(other) == total_at(place) && other < place);
      rank += is_before && !stops(own[other]) ? 1 : 0;
    }
    if (rank >= beams) return;
    const int64_t rows = int64_t{groups} * beams;
    const int64_t row = group * beams + rank;
    survivors[row] = own[place] % vocabulary;
    survivors[rows + row] = static_cast<int32_t>(group * beams + own[place] / vocabulary);
    survivors[2 * rows + row] = place;
  }
};

// Gives each row the past of its parent. It shares the full pages, and gets a copy of the last one's slots:
//
//   parent_table[parent]   | 7 | 2 | 9 |
//   page_table[row]        | 7 | 2 | 4 |      4 is the row's own, and is given
struct PageFork {
  KvCache cache;
  int64_t halves = 0;  // two for each layer: keys and values
  int64_t heads = 0;
  int64_t head_size = 0;
  int64_t rows = 0;
  const int32_t* parents = nullptr;
  const int32_t* pasts = nullptr;  // how many positions each row inherits
  const int32_t* parent_table = nullptr;
  int32_t* page_table = nullptr;
  int64_t table_width = 0;

  OPSMITH_INLINE int32_t full_pages(int64_t row) const { return pasts[row] >> cache.page_shift; }
  OPSMITH_INLINE int32_t inherited(int64_t row, int32_t index) const {
    return parent_table[parents[row] * table_width + index];
  }
  OPSMITH_INLINE int32_t own_page(int64_t row) const { return page_table[row * table_width + full_pages(row)]; }

  // What is to be copied of one head, whose slots are contiguous.
  OPSMITH_INLINE int64_t head_bytes(int64_t row) const {
    return cache.slot_of(pasts[row]) * head_size * size_of(cache.data.type);
  }
  OPSMITH_INLINE void* head_in(int32_t page, int64_t half, int64_t head) const {
    const int64_t in_page = half / 2 * cache.layer_stride + half % 2 * cache.value_offset + head * cache.head_stride;
    return (cache.data + (page * cache.page_stride + in_page)).data;
  }
};

// Each back end's.
void run(const Context& context, const Guidance& job);
void run(const Context& context, const Filter& job);
void run(const Context& context, const BeamStep& job);
void run(const Context& context, const PageFork& job);

}  // namespace opsmith::inference
