// Packs all that the op needs to know of a step into one buffer, so that it takes one upload.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "engine/model.hpp"
#include "engine/op_call.hpp"
#include "engine/scheduler.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith::engine {

// An array in a buffer: a vector, or with `columns` a matrix. An optional one is absent if it has no rows.
struct Region {
  int64_t offset = 0;  // in bytes
  Type type = Type::kInt32;
  int64_t rows = 0;
  int64_t columns = 0;

  template <class Element>
  Element* in(std::byte* buffer) const {
    return reinterpret_cast<Element*>(buffer + offset);
  }

  TensorView tensor_in(std::byte* buffer) const;
  std::optional<TensorView> optional_tensor_in(std::byte* buffer) const;
};

// Lays regions one after another.
class BufferLayout {
 public:
  explicit BufferLayout(int64_t alignment) : alignment_(alignment) {}

  Region add(Type type, int64_t rows, int64_t columns = 0);
  int64_t bytes() const { return bytes_; }

 private:
  int64_t alignment_;
  int64_t bytes_ = 0;
};

// The regions are the op's arguments of the same names.
class StepInputs {
 public:
  StepInputs(const Step& step, const Model& model);

  int64_t bytes() const { return bytes_; }
  void write(std::byte* buffer) const;

  Region query_starts, lengths, tokens, positions, rows, settings, streams, mark_starts, frequencies, page_table, marks,
      embeddings;
  int64_t max_queries = 0;
  int64_t max_length = 0;
  std::optional<int64_t> logprobs;  // the most that any row asks for

 private:
  void write_batch(std::byte* buffer) const;
  void write_tokens(std::byte* buffer) const;
  void write_frequencies(std::byte* buffer) const;
  void write_sampling(std::byte* buffer) const;
  void write_marks(std::byte* buffer) const;

  const Step& step_;
  const Model& model_;
  int64_t bytes_ = 0;
};

}  // namespace opsmith::engine
