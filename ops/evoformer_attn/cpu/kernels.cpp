// A block of queries meets all the keys at once, so its softmax is the plain one, and P and dS stay in the cache
// between the products that make and use them: two in the forward pass, five in the backward pass.
#include "cpu/kernels.hpp"

#include <cmath>

#include "cpu/gemm.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using evoformer::Attention, evoformer::Input, evoformer::kQueryBlock, evoformer::Scratch, evoformer::Slice;

constexpr float kLowestFloat = -0x1.fffffep127F;

void fill(float* to, int64_t count, float value) {
  for (int64_t index = 0; index < count; ++index) to[index] = value;
}

template <class Element>
OPSMITH_INLINE void read_row(const Element* from, int64_t stride, int count, float* to) {
  int index = 0;
  for (; stride == 1 && index + kLanes <= count; index += kLanes) store(to + index, load(from + index));
  for (; index < count; ++index) to[index] = widen(from[index * stride]);
}

template <class Element>
OPSMITH_INLINE void write_row(const float* from, int count, float factor, Element* to) {
  int index = 0;
  for (; index + 2 * kLanes <= count; index += 2 * kLanes)
    store_two(to + index, times(load(from + index), splat(factor)), times(load(from + index + kLanes), splat(factor)));
  for (; index < count; ++index) to[index] = round_to<Element>(from[index] * factor);
}

// What both passes do with a slice.
class SlicePass {
 public:
  SlicePass(const Attention& job, const Slice& slice, const Scratch& scratch)
      : job_(job), slice_(slice), scratch_(scratch), length_(job.shape.length), size_(job.shape.head_size) {
    read_bias(job.mask, 0, scratch.mask);
    for (int key = 0; key < length_; ++key) scratch.mask[key] = evoformer::clamp_mask(scratch.mask[key]);
    fill(scratch.mask + length_, scratch.keys - length_, -INFINITY);
    fill(scratch.pair, scratch.keys, 0);
  }

  // Widens `count` positions from `first` on into `rows` rows, padded with zeros.
  void read(const Input& input, int first, int count, int rows, float* to) const {
    with_element(job_.type, [&](auto element) {
      for (int index = 0; index < count; ++index) {
        float* row = to + index * scratch_.depth;
        read_row(input.at<decltype(element)>(slice_, first + index), input.element_stride, size_, row);
        fill(row + size_, scratch_.depth - size_, 0);
      }
    });
    fill(to + count * scratch_.depth, (rows - count) * scratch_.depth, 0);
  }

  // Reads k or v into by_key.
  void read_keys(const Input& input) const { read(input, 0, length_, scratch_.keys, scratch_.by_key); }

  void transpose_keys(float* to) const {
    constexpr int kBlock = 16;
    for (int first = 0; first < scratch_.keys; first += kBlock) {
      for (int element = 0; element < size_; ++element) {
        for (int key = first; key < first + kBlock; ++key)
          to[element * scratch_.pitch + key] = scratch_.by_key[key * scratch_.depth + element];
      }
    }
  }

  // Writes one position of a contiguous [B, N, L, H, D] tensor.
  void write(const float* from, float factor, void* tensor, int position) const {
    with_element(job_.type, [&](auto element) {
      write_row(from, size_, factor, static_cast<decltype(element)*>(tensor) + job_.shape.offset_of(slice_, position));
    });
  }

  // to[query, key] = queries[query] · keys[key]
  void dot_with_keys(const float* queries, int count, const float* transposed, float* to) const {
    Gemm{queries, scratch_.depth, 1, transposed, scratch_.pitch, to, scratch_.pitch}.run(count, scratch_.keys, size_);
  }

  // result[query] = Σ weights[query, key] by_key[key]
  void sum_over_keys(const float* weights, int count) const {
    Gemm{weights, scratch_.pitch, 1, scratch_.by_key, scratch_.depth, scratch_.result, scratch_.depth}.run(count, size_,
                                                                                                           length_);
  }

  // to[key] (+)= Σ weights[query, key] values[query]
  void sum_over_queries(const float* weights, const float* values, int count, float* to, bool add) const {
    Gemm{weights, 1, scratch_.pitch, values, scratch_.depth, to, scratch_.depth}.run(length_, size_, count, add);
  }

  // Turns a query's products with the keys into its scores, and returns the largest.
  float score(float* row, int query) const {
    if (job_.pair.data != nullptr) read_bias(job_.pair, query, scratch_.pair);
    const Vector scale = splat(job_.scale);
    const float* pair = scratch_.pair;
    const float* mask = scratch_.mask;
    Vector largest = splat(kLowestFloat);
    for (int key = 0, keys = scratch_.keys; key < keys; key += kLanes) {
      const Vector scores = add(multiply_add(load(row + key), scale, load(mask + key)), load(pair + key));
      store(row + key, scores);
      largest = maximum(scores, largest);
    }
    float lanes[kLanes];
    store(lanes, largest);
    float most = lanes[0];
    for (const float lane : lanes) most = lane > most ? lane : most;
    return most;
  }

  evoformer::Statistics* statistics_of(int query) const {
    return job_.statistics + job_.shape.index_of(slice_) * length_ + query;
  }

 private:
  void read_bias(const Input& bias, int query, float* to) const {
    if (bias.data == nullptr) return fill(to, length_, 0);
    with_element(job_.type, [&](auto element) {
      read_row(bias.at<decltype(element)>(slice_, query), bias.element_stride, length_, to);
    });
  }

  const Attention& job_;
  const Slice& slice_;
  const Scratch& scratch_;
  int length_;
  int size_;
};

// Turns scores into exp(score - shift), and returns their sum.
float exponentiate(float* row, int keys, float shift) {
  Vector total = splat(0);
  for (int key = 0; key < keys; key += kLanes) {
    const Vector weights = exponential(add(load(row + key), splat(-shift)));
    store(row + key, weights);
    total = add(total, weights);
  }
  return sum(total);
}

// Turns a query's scores into P, and its dP into dS.
void differentiate_softmax(float* p, float* ds, int keys, evoformer::Statistics statistics) {
  Vector delta = splat(0);
  for (int key = 0; key < keys; key += kLanes) {
    const Vector weights =
        times(exponential(add(load(p + key), splat(-statistics.shift))), splat(statistics.inverse_total));
    store(p + key, weights);
    delta = multiply_add(weights, load(ds + key), delta);
  }
  const Vector minus_delta = splat(-sum(delta));
  for (int key = 0; key < keys; key += kLanes) store(ds + key, times(load(p + key), add(load(ds + key), minus_delta)));
}

void add_row(const float* from, int count, float* to) {
  for (int index = 0; index < count; ++index) to[index] += from[index];
}

int block_from(int first, int length) { return length - first < kQueryBlock ? length - first : kQueryBlock; }

}  // namespace

void forward_slice(const Attention& job, const Slice& slice, const Scratch& scratch) {
  const SlicePass pass(job, slice, scratch);
  pass.read_keys(job.k);
  pass.transpose_keys(scratch.k_transposed);
  pass.read_keys(job.v);
  for (int first = 0; first < job.shape.length; first += kQueryBlock) {
    const int count = block_from(first, job.shape.length);
    pass.read(job.q, first, count, kQueryBlock, scratch.q);
    pass.dot_with_keys(scratch.q, count, scratch.k_transposed, scratch.p);
    float inverse_totals[kQueryBlock];
    for (int index = 0; index < count; ++index) {
      float* row = scratch.p + index * scratch.pitch;
      const float shift = pass.score(row, first + index);
      // No key has weight where the pair bias is -inf throughout.
      const float total = exponentiate(row, scratch.keys, shift);
      inverse_totals[index] = total == 0 ? 0 : 1 / total;
      if (job.statistics != nullptr) *pass.statistics_of(first + index) = {shift, inverse_totals[index]};
    }
    pass.sum_over_keys(scratch.p, count);
    for (int index = 0; index < count; ++index)
      pass.write(scratch.result + index * scratch.depth, inverse_totals[index], job.out, first + index);
  }
}

void backward_slice(const Attention& job, const evoformer::Gradients& gradients, const Slice& slice,
                    const Scratch& scratch, const evoformer::BiasSums& sums) {
  const int length = job.shape.length;
  const SlicePass pass(job, slice, scratch);
  pass.read_keys(job.v);
  pass.transpose_keys(scratch.v_transposed);
  pass.read_keys(job.k);
  pass.transpose_keys(scratch.k_transposed);
  if (sums.mask != nullptr) fill(sums.mask, length, 0);
  for (int first = 0; first < length; first += kQueryBlock) {
    const int count = block_from(first, length);
    pass.read(job.q, first, count, kQueryBlock, scratch.q);
    pass.read(gradients.d_out, first, count, kQueryBlock, scratch.d_out);
    pass.dot_with_keys(scratch.q, count, scratch.k_transposed, scratch.p);
    pass.dot_with_keys(scratch.d_out, count, scratch.v_transposed, scratch.ds);
    for (int index = 0; index < count; ++index) {
      float* p = scratch.p + index * scratch.pitch;
      float* ds = scratch.ds + index * scratch.pitch;
      pass.score(p, first + index);
      differentiate_softmax(p, ds, scratch.keys, *pass.statistics_of(first + index));
      if (!sums.pair) continue;
      const Floats row = sums.pair + int64_t{first + index} * length;
      if (sums.add_pair) {
        add_row(ds, length, row.as<float>());
      } else {
        with_element(row.type, [&](auto element) { write_row(ds, length, 1, row.as<decltype(element)>()); });
      }
    }
    pass.sum_over_queries(scratch.p, scratch.d_out, count, scratch.dv, first > 0);
    pass.sum_over_queries(scratch.ds, scratch.q, count, scratch.dk, first > 0);
    pass.sum_over_keys(scratch.ds, count);
    for (int index = 0; index < count; ++index)
      pass.write(scratch.result + index * scratch.depth, job.scale, gradients.dq, first + index);
    if (sums.mask == nullptr) continue;
    // Pairwise, which keeps the rounding errors small.
    for (int gap = 1; gap < count; gap *= 2) {
      for (int index = 0; index + gap < count; index += 2 * gap)
        add_row(scratch.ds + (index + gap) * scratch.pitch, length, scratch.ds + index * scratch.pitch);
    }
    add_row(scratch.ds, length, sums.mask);
  }
  for (int key = 0; key < length; ++key) {
    pass.write(scratch.dk + key * scratch.depth, job.scale, gradients.dk, key);
    pass.write(scratch.dv + key * scratch.depth, 1, gradients.dv, key);
  }
}

}  // namespace opsmith::OPSMITH_ISA
