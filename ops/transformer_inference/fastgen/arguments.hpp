// How FastGen's functions read their arguments.
#pragma once

#include <algorithm>

#include "buffers.hpp"
#include "description.hpp"
#include "fastgen/elementwise.hpp"

namespace opsmith::inference::fastgen {

// A function that takes a workspace returns how many floats it needs. Given None, it does nothing else.
class Workspace {
 public:
  explicit Workspace(const Tensor& tensor) : tensor_(tensor) {}

  bool is_given() const { return static_cast<bool>(tensor_); }
  int64_t floats() const { return floats_; }

  // Null without a tensor. Each part is a whole number of cache lines.
  template <class Element>
  Element* take(int64_t count) {
    constexpr int64_t kLineBytes = 128;
    const int64_t start = floats_;
    floats_ += round_up(count * int64_t{sizeof(Element)}, kLineBytes) / int64_t{sizeof(float)};
    return is_given() ? reinterpret_cast<Element*>(workspace_of(tensor_, floats_) + start) : nullptr;
  }

 private:
  const Tensor& tensor_;
  int64_t floats_ = 0;
};

// All axes but the last count as one.
inline int64_t row_count(const Tensor& tensor) {
  const int64_t rows = tensor.count() / axis_of(tensor, tensor.ndim() - 1);
  require(rows <= kMaxStepTokens, tensor.name(), " must have at most ", kMaxStepTokens, " rows, but has ", rows);
  return rows;
}

// A matrix with any strides, a contiguous tensor with any number of axes, or an absent one.
inline Rows rows_in(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.ndim() != 2) return {floats_of(tensor), tensor.size(-1)};
  require_floats(tensor);
  return {{tensor.data(), tensor.type()}, tensor.stride(0), tensor.stride(1)};
}

inline int32_t* int32_of(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  return elements_of<int32_t>(tensor, Type::kInt32, shape);
}

inline int64_t* int64_of(const Tensor& tensor, int64_t count) {
  return elements_of<int64_t>(tensor, Type::kInt64, {count});
}

inline const Sequence* sequences_in(const Tensor& seqs) {
  return reinterpret_cast<const Sequence*>(int32_of(seqs, {kAnySize, 4}));
}

// A GPU's tensors cannot be read without waiting for it, so their values are trusted.
inline bool can_read(const Context& context) { return context.device().type == OPSMITH_DEVICE_CPU; }

inline RaggedTokens ragged_tokens(const Context& context, const Tensor& seqs, const Tensor& tokens_to_seq,
                                  int64_t count) {
  const RaggedTokens tokens{sequences_in(seqs), int32_of(tokens_to_seq, {count})};
  for (int64_t token = 0; can_read(context) && token < count; ++token) {
    if (token > 0 && tokens.is_padding(token)) continue;
    const int32_t index = tokens.sequence_of[token];
    require(index >= 0 && index < seqs.size(0), "tokens_to_seq[", token, "] is ", index, ", but there are ",
            seqs.size(0), " sequences");
    const Sequence& sequence = tokens.sequences[index];
    require(token >= sequence.first_token && token - sequence.first_token < sequence.tokens && sequence.past >= 0 &&
                tokens.position(token) < kLargestAxis,
            "token ", token, " has no position in sequence ", index);
  }
  return tokens;
}

}  // namespace opsmith::inference::fastgen
