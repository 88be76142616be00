// Stands in for transformer_inference, with a model in which every input changes all later tokens: a position's key
// is a hash of its inputs and of the keys that it sees, and a token is a hash of the last key and of the settings.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <limits>

#include "hashing.hpp"
#include "opsmith/abi.h"

namespace opsmith::engine {
namespace {

struct Argument {
  void* data = nullptr;
  int64_t number = 0;  // an int, or a tensor's first size
  int64_t stride = 0;  // of a matrix's rows

  template <class Element = int32_t>
  Element& at(int64_t row, int64_t column = 0) const {
    return static_cast<Element*>(data)[stride > 0 ? row * stride + column : row];
  }
};
using Arguments = std::array<Argument, 11>;

Argument read(const OpsmithValue& value) {
  if (value.kind != OPSMITH_TENSOR) return {nullptr, value.kind == OPSMITH_INT ? value.as.integer : 0};
  const OpsmithTensor& tensor = *value.as.tensor;
  return {tensor.data, tensor.shape[0], tensor.ndim == 2 ? tensor.strides[0] : 0};
}

const Arguments& kept(const OpsmithValue& handle) { return *static_cast<const Arguments*>(handle.as.handle); }

int32_t keep(const OpsmithContext* /*context*/, const OpsmithValue* arguments, int32_t count, OpsmithValue* result) {
  auto* copy = new Arguments;
  std::transform(arguments, arguments + count, copy->begin(), read);
  *result = {OPSMITH_HANDLE, 0, {.handle = copy}};
  return OPSMITH_OK;
}

template <int Counted>
int32_t size(const OpsmithContext* /*context*/, const OpsmithValue* arguments, int32_t /*count*/, OpsmithValue* out) {
  *out = {OPSMITH_INT, 0, {.integer = 1024 * arguments[Counted].as.integer}};
  return OPSMITH_OK;
}

void sample(const Arguments& sampling, int64_t row, uint64_t key, bool invalid) {
  const auto& [settings, streams, noise, starts, marks, previous, stable, scratch, picks, top, logprobs] = sampling;
  if (settings.at<double>(row) > 0) key = mix(mix(key, streams.at<int64_t>(row)), streams.at<int64_t>(row, 1));
  const auto marked = [&](int64_t list) {
    uint64_t set = 0;
    for (int32_t at = marks.data ? starts.at(list) : 0; marks.data && at < starts.at(list + 1); ++at) {
      set |= uint64_t{1} << (marks.at(at) < 0 ? previous.at(-1 - marks.at(at)) : marks.at(at));
    }
    return set;
  };
  auto token = static_cast<int32_t>(mix(key, marked(2 * row)) % kVocabulary);
  while ((marked(2 * row + 1) >> token & 1) != 0) token = (token + 1) % kVocabulary;
  picks.at(0, row) = token;
  picks.at(1, row) = invalid ? 1 : 0;
}

int32_t forward(const OpsmithContext* context, const OpsmithValue* arguments, int32_t /*count*/, OpsmithValue* result) {
  const auto fail = [&](const char* message) {
    std::snprintf(context->error, context->error_capacity, "%s", message);
    return OPSMITH_FAILED;
  };
  const int64_t window = kept(arguments[0])[0].number;
  const Arguments& inputs = kept(arguments[1]);
  const Argument &tokens = inputs[0], &previous = inputs[1], &embeddings = inputs[2], &positions = inputs[3],
                 &frequencies = inputs[4];
  const Arguments& batch = kept(arguments[2]);
  const Argument &starts = batch[0], &lengths = batch[1], &table = batch[2];
  const OpsmithTensor& cache = *arguments[3].as.tensor;
  const Argument rows = read(arguments[4]);
  if (read(arguments[7]).number < 1024 * tokens.number) return fail("the workspace is too small");

  int64_t row = 0;
  for (int64_t sequence = 0; sequence < lengths.number; ++sequence) {
    const auto slot = [&](int64_t position, bool of_value = false) -> uint64_t& {
      const int64_t page = table.at(sequence, position / cache.shape[4]);
      const int64_t offset =
          page * cache.strides[2] + (of_value ? cache.strides[1] : 0) + position % cache.shape[4] * cache.strides[4];
      return *reinterpret_cast<uint64_t*>(static_cast<float*>(cache.data) + offset);
    };
    const bool spoils = std::count(&tokens.at(starts.at(sequence)), &tokens.at(starts.at(sequence + 1)), kNanToken) > 0;
    for (int64_t index = starts.at(sequence); index < starts.at(sequence + 1); ++index) {
      const int64_t position = lengths.at(sequence) - (starts.at(sequence + 1) - index);
      int32_t token = tokens.at(index);
      if (token == std::numeric_limits<int32_t>::min()) token = static_cast<int32_t>(embeddings.at<float>(index, 1));
      if (token < 0) token = previous.at(-1 - token);
      if (token == kFailingToken) return fail("the kernel has failed");
      const float frequency = frequencies.at<float>(frequencies.stride > 0 ? index : 0);
      uint64_t key = mix(mix(token, positions.at<int64_t>(index)), static_cast<uint64_t>(frequency));
      bool invalid = spoils;
      for (int64_t seen = window > 0 ? std::max<int64_t>(position + 1 - window, 0) : 0; seen < position; ++seen) {
        key = key * 31 + slot(seen);
        invalid |= slot(seen, true) != 0;
      }
      slot(position) = key;
      slot(position, true) = spoils ? 1 : 0;
      if (row < rows.number && rows.at(row) == index) {
        sample(kept(arguments[6].as.items[0]), row++, key, invalid);
      }
    }
  }
  *result = {OPSMITH_INT, 0, {.integer = 0}};
  return OPSMITH_OK;
}

constexpr OpsmithFunction kFunctions[] = {
    {"model", "(int window) -> Handle", keep},
    {"batch", "(Tensor a, Tensor b, Tensor c, int d, int e, int f) -> Handle", keep},
    {"inputs", "(Tensor a, Tensor? b, Tensor? c, Tensor d, Tensor? e, float f) -> Handle", keep},
    {"sampling",
     "(Tensor a, Tensor b, Tensor? c, Tensor? d, Tensor? e, Tensor? f, bool g, Tensor! h, Tensor! i, Tensor!? j, "
     "Tensor!? k) -> Handle",
     keep},
    {"forward_workspace_size", "(Handle model, int tokens, int rows) -> int", size<1>},
    {"sampling_scratch_size", "(int rows, int vocabulary) -> int", size<0>},
    {"forward", "(Handle a, Handle b, Handle c, Tensor! d, Tensor e, Tensor! f, Handle[] g, Tensor! h) -> int",
     forward},
};
constexpr OpsmithTable kTable = {OPSMITH_ABI_VERSION, std::size(kFunctions), kFunctions,
                                 [](void* handle) { delete static_cast<Arguments*>(handle); }};

}  // namespace
}  // namespace opsmith::engine

extern "C" OPSMITH_EXPORT const OpsmithTable* opsmith_table() { return &opsmith::engine::kTable; }
