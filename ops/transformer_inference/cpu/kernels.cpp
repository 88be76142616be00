#include "cpu/kernels.hpp"

#include "common/simd.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using inference::Attention;
using inference::History;
using inference::Narrowing;
using inference::Normalization;
using inference::Product;

constexpr int64_t kCacheLine = 64;

int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class From, class To>
void convert_typed(const From* from, To* to, int64_t count) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) store(to + index, load(from + index));
  for (; index < count; ++index) to[index] = round_to<To>(widen(from[index]));
}

void convert(Floats from, Floats to, int64_t count) {
  with_element(from.type, [&](auto source) {
    with_element(to.type,
                 [&](auto target) { convert_typed(from.as<decltype(source)>(), to.as<decltype(target)>(), count); });
  });
}

// ---- Products

constexpr int kTileRows = 4;
constexpr int kTileTokens = kRegisters == 32 ? 6 : 3;

void finish(const Product& job, int64_t token, int64_t row, float total) {
  const int64_t index = token * job.out_stride + row;
  total = activate(job.activation, total);
  if (job.factor != nullptr) total *= job.factor[index];
  job.out.set(index, job.residual != nullptr ? job.residual[index] + total : total);
}

void multiply_coded(const Product& job, int64_t row) {
  const inference::Linear& linear = job.linear;
  for (int64_t token = 0; token < job.tokens; ++token) {
    double total = linear.bias ? linear.bias.get(row) : 0.0F;
    for (int64_t column = 0; column < linear.columns; ++column)
      total += linear.decoded(row, column) * job.x[token * linear.columns + column];
    finish(job, token, row, static_cast<float>(total));
  }
}

// Rows `spacing` apart, starting at `row`, times `Tokens` inputs, with all the sums in registers.
template <int Rows, int Tokens, class Weight>
void multiply_tile(const Product& job, int64_t row, int64_t spacing, int64_t token) {
  constexpr int64_t kLine = kCacheLine / sizeof(Weight);
  constexpr int64_t kAhead = 1024 / sizeof(Weight);
  const int64_t columns = job.linear.columns;
  const int64_t stride = spacing * columns;
  const Weight* weights = job.linear.weight.as<Weight>() + row * columns;
  const float* x = job.x + token * columns;

  Vector sums[Rows][Tokens];
  for (auto& of_row : sums) {
    for (Vector& value : of_row) value = splat(0);
  }
  const auto accumulate = [&](int64_t column) {
    for (int r = 0; r < Rows; ++r) {
      const Vector weight = load(weights + r * stride + column);
      for (int t = 0; t < Tokens; ++t) sums[r][t] = multiply_add(weight, load(x + t * columns + column), sums[r][t]);
    }
  };
  int64_t column = 0;
  for (; column + kLine <= columns; column += kLine) {
    for (int r = 0; r < Rows; ++r) prefetch(weights + r * stride + column + kAhead);
    for (int64_t lane = 0; lane < kLine; lane += kLanes) accumulate(column + lane);
  }
  for (; column + kLanes <= columns; column += kLanes) accumulate(column);

  float totals[Rows][Tokens];
  for (int r = 0; r < Rows; ++r) {
    for (int t = 0; t < Tokens; ++t) totals[r][t] = sum(sums[r][t]);
  }
  for (int r = 0; r < Rows; ++r) {
    const float bias = job.linear.bias ? job.linear.bias.get(row + r * spacing) : 0.0F;
    for (int t = 0; t < Tokens; ++t) {
      float total = totals[r][t];
      for (int64_t rest = column; rest < columns; ++rest)
        total += widen(weights[r * stride + rest]) * x[t * columns + rest];
      finish(job, token + t, row + r * spacing, total + bias);
    }
  }
}

// The tokens from `token` on, in the widest tiles that fit.
template <int Rows, int Tokens, class Weight>
void multiply_tokens(const Product& job, int64_t row, int64_t spacing, int64_t token) {
  for (; token + Tokens <= job.tokens; token += Tokens) multiply_tile<Rows, Tokens, Weight>(job, row, spacing, token);
  if constexpr (Tokens > 1)
    multiply_tokens<Rows, Tokens == 6 ? 4 : Tokens == 4 ? 2 : Tokens - 1, Weight>(job, row, spacing, token);
}

// A tile takes one row from each quarter of the range, so that memory is read as four long streams.
void multiply(const Product& job, int64_t begin, int64_t end) {
  if (job.linear.coded()) {
    for (int64_t row = begin; row < end; ++row) multiply_coded(job, row);
    return;
  }
  with_element(job.linear.weight.type, [&](auto weight) {
    using Weight = decltype(weight);
    const int64_t spacing = (end - begin) / kTileRows;
    for (int64_t row = begin; row < begin + spacing; ++row)
      multiply_tokens<kTileRows, kTileTokens, Weight>(job, row, spacing, 0);
    for (int64_t row = begin + spacing * kTileRows; row < end; ++row) multiply_tokens<1, 1, Weight>(job, row, 0, 0);
  });
}

// ---- Attention

template <class Element>
float dot(const float* query, const Element* key, int64_t size) {
  Vector sums = splat(0);
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) sums = multiply_add(load(query + index), load(key + index), sums);
  float total = sum(sums);
  for (; index < size; ++index) total += query[index] * widen(key[index]);
  return total;
}

// out = out * keep + the sum of weights[key] * values[key], on `Vectors` vectors of each value.
template <int Vectors, class Element>
void blend_columns(float* out, float keep, const float* weights, const Element* values, int64_t keys, int64_t size) {
  Vector sums[Vectors];
  for (int v = 0; v < Vectors; ++v) sums[v] = multiply_add(load(out + v * kLanes), splat(keep), splat(0));
  for (int64_t key = 0; key < keys; ++key) {
    for (int v = 0; v < Vectors; ++v)
      sums[v] = multiply_add(splat(weights[key]), load(values + key * size + v * kLanes), sums[v]);
  }
  for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, sums[v]);
}

template <class Element>
void blend(float* out, float keep, const float* weights, const Element* values, int64_t keys, int64_t size) {
  constexpr int64_t kWide = 4;
  int64_t index = 0;
  for (; index + kWide * kLanes <= size; index += kWide * kLanes)
    blend_columns<kWide>(out + index, keep, weights, values + index, keys, size);
  for (; index + kLanes <= size; index += kLanes)
    blend_columns<1>(out + index, keep, weights, values + index, keys, size);
  for (; index < size; ++index) {
    out[index] *= keep;
    for (int64_t key = 0; key < keys; ++key) out[index] += weights[key] * widen(values[key * size + index]);
  }
}

template <class Element>
void prefetch_all(const Element* from, int64_t count) {
  for (int64_t index = 0; index < count; index += kCacheLine / static_cast<int64_t>(sizeof(Element)))
    prefetch(from + index);
}

// Softmax runs over the keys a chunk at a time, rescaling what it has whenever the largest score rises.
template <class Element>
void attend_typed(const Attention& job, const History& history, int64_t sequence, int64_t head) {
  constexpr int64_t kChunk = 64;
  constexpr int64_t kKeysAhead = 8;
  const int64_t size = job.heads.size;
  const int64_t key_head = head / job.heads.group();
  const Element* keys = history.cache.as<Element>() + job.cache_offset(history.capacity, 0, sequence, key_head);
  const Element* values = history.cache.as<Element>() + job.cache_offset(history.capacity, 1, sequence, key_head);
  for (int64_t query = 0; query < job.queries; ++query) {
    const float* asking = job.query_of(sequence, query, head);
    const int64_t visible = job.end_of_visible(history, query);
    const int64_t mask_row = history.mask.row(sequence, head, query);
    float* out = job.out + (sequence * job.queries + query) * job.heads.width() + head * size;
    for (int64_t index = 0; index < size; ++index) out[index] = 0;
    float largest = inference::kLowestScore;
    float total = 0;
    for (int64_t first = job.first_visible(history, query); first < visible; first += kChunk) {
      const int64_t count = smaller(kChunk, visible - first);
      const float previous = largest;
      float weights[kChunk];
      for (int64_t key = first; key < first + count; ++key) {
        prefetch_all(keys + (key + kKeysAhead) * size, size);
        prefetch_all(values + key * size, size);
        const float score = dot(asking, keys + key * size, size) * job.scoring.scale + history.mask.bias(mask_row, key);
        weights[key - first] = score;
        if (score > largest) largest = score;
      }
      const float keep = expf(previous - largest);
      total *= keep;
      for (int64_t key = 0; key < count; ++key) total += weights[key] = expf(weights[key] - largest);
      blend(out, keep, weights, values + first * size, count, size);
    }
    for (int64_t index = 0; index < size; ++index) out[index] = inference::weighted_mean(out[index], total);
  }
}

void attend(const Attention& job, const History& history, int64_t sequence, int64_t head) {
  with_element(history.cache.type,
               [&](auto element) { attend_typed<decltype(element)>(job, history, sequence, head); });
}

// ---- Norms and copies

// Works through mixed storage types as float32, a piece at a time.
constexpr int64_t kPiece = 256;

void normalize(const Normalization& job, int64_t token) {
  const int64_t width = job.norm.width;
  float* row = job.residual + token * width;
  float first[kPiece];
  float second[kPiece];
  for (int64_t start = 0; job.delta && start < width; start += kPiece) {
    const int64_t count = smaller(kPiece, width - start);
    convert(job.delta + (token * width + start), {first}, count);
    for (int64_t index = 0; index < count; ++index) row[start + index] += first[index];
  }

  const int64_t whole = width / kLanes * kLanes;
  Vector sums = splat(0);
  for (int64_t index = 0; index < whole; index += kLanes) sums = multiply_add(load(row + index), splat(1), sums);
  float total = sum(sums);
  for (int64_t index = whole; index < width; ++index) total += row[index];
  const float mean = job.norm.centres() ? job.norm.mean_of(total) : 0.0F;

  sums = splat(0);
  for (int64_t index = 0; index < whole; index += kLanes) {
    const Vector centred = multiply_add(load(row + index), splat(1), splat(-mean));
    sums = multiply_add(centred, centred, sums);
  }
  total = sum(sums);
  for (int64_t index = whole; index < width; ++index) total += (row[index] - mean) * (row[index] - mean);
  const float scale = job.norm.scale(total);

  for (int64_t start = 0; start < width; start += kPiece) {
    const int64_t count = smaller(kPiece, width - start);
    convert(job.norm.weight + start, {first}, count);
    if (job.norm.centres()) {
      convert(job.norm.bias + start, {second}, count);
    } else {
      memset(second, 0, sizeof second);
    }
    for (int64_t index = 0; index < count; ++index) second[index] += (row[start + index] - mean) * scale * first[index];
    convert({second}, job.out + (token * width + start), count);
  }
}

void alter_head(float* head, const inference::Norm& norm, const float* turns, int64_t size) {
  if (norm.weight) normalize({norm, head, {}, 1, {head}}, 0);
  const int64_t half = size / 2;
  for (int64_t pair = 0; turns != nullptr && pair < half; ++pair) {
    const float first = head[pair];
    const float second = head[half + pair];
    head[pair] = first * turns[pair] - second * turns[half + pair];
    head[half + pair] = second * turns[pair] + first * turns[half + pair];
  }
}

void append(const Attention& job, const History& history, int64_t sequence, int64_t key_head) {
  const int64_t size = job.heads.size;
  for (int64_t query = 0; query < job.queries; ++query) {
    const float* turns = job.turns == nullptr ? nullptr : job.turns + (sequence * job.queries + query) * size;
    for (int64_t head = key_head * job.heads.group(); head < (key_head + 1) * job.heads.group(); ++head)
      alter_head(job.query_of(sequence, query, head), job.scoring.query_norm, turns, size);
    float* key = job.key_of(sequence, query, key_head);
    alter_head(key, job.scoring.key_norm, turns, size);
    for (int half = 0; half < 2; ++half) {
      const int64_t place =
          job.cache_offset(history.capacity, half, sequence, key_head) + (history.past + query) * size;
      convert({key + half * job.heads.key_width()}, history.cache + place, size);
    }
  }
}

bool narrow(const Narrowing& job, int64_t begin, int64_t end) {
  bool exact = true;
  for (int64_t start = begin; start < end; start += kPiece) {
    const int64_t count = smaller(kPiece, end - start);
    const float* wide = job.from + start;
    const Floats copy = job.to + start;
    prefetch_all(wide + 2 * kPiece, kPiece);
    prefetch_all(copy.as<Float16>() + 2 * kPiece, kPiece);
    const auto matches = [&] {
      float restored[kPiece];
      convert(copy, {restored}, count);
      return memcmp(restored, wide, static_cast<size_t>(count) * sizeof(float)) == 0;
    };
    if (matches()) continue;
    with_element(copy.type, [&](auto element) { convert_typed(wide, copy.as<decltype(element)>(), count); });
    exact = exact && matches();
  }
  return exact;
}

}  // namespace

const inference::CpuKernels& inference_kernels() {
  static constexpr inference::CpuKernels kKernels{multiply, append, attend, normalize, convert, narrow};
  return kKernels;
}

}  // namespace opsmith::OPSMITH_ISA
