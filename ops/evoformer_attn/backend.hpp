// What each back end provides. Its arguments have been checked, and no axis is empty.
//
//   S[b,n,h,i,j] = q[b,n,i,h] · k[b,n,j,h] / √D + mask[b,n,j] + pair[b,h,i,j]
//   P = softmax of S over j                 out[b,n,i,h] = Σj P v[b,n,j,h]
//
//   dP = d_out · v      delta = Σj P dP = d_out · out      dS = P (dP - delta)
//   dq = Σj dS k / √D      dk = Σi dS q / √D      dv = Σi P d_out      d_mask = Σh,i dS      d_pair = Σn dS
//
// n is the row, i the query and j the key. A slice is one (b, n, h): a plain attention over L positions.
#pragma once

#include "common/floats.hpp"
#include "opsmith/op.hpp"

namespace opsmith::evoformer {

// A mask below this, such as -inf, counts as this. It swallows any score, as -1e9 does, so a row that is masked
// whole attends evenly to all its keys, however the mask is written.
inline constexpr float kLowestMask = -1e30F;

OPSMITH_INLINE float clamp_mask(float mask) { return mask < kLowestMask ? kLowestMask : mask; }

struct Slice {
  int batch;
  int row;
  int head;
};

struct Shape {
  int batch;      // B
  int rows;       // N
  int length;     // L
  int heads;      // H
  int head_size;  // D

  OPSMITH_INLINE int64_t slices() const { return int64_t{batch} * rows * heads; }
  OPSMITH_INLINE int64_t pairs() const { return int64_t{batch} * heads * length * length; }

  OPSMITH_INLINE int64_t index_of(const Slice& slice) const {
    return (int64_t{slice.batch} * rows + slice.row) * heads + slice.head;
  }
  OPSMITH_INLINE Slice slice_at(int64_t index) const {
    return {static_cast<int>(index / heads / rows), static_cast<int>(index / heads % rows),
            static_cast<int>(index % heads)};
  }

  // Where a position of a slice starts in a contiguous [B, N, L, H, D] tensor.
  OPSMITH_INLINE int64_t offset_of(const Slice& slice, int position) const {
    return (((int64_t{slice.batch} * rows + slice.row) * length + position) * heads + slice.head) * head_size;
  }
};

inline constexpr int64_t kLargestVectorisedStride = 1 << 22;

// An input, as a matrix for each slice: [L, D] for q, k, v and d_out, [1, L] for the mask and [L, L] for the pair bias.
struct Input {
  const void* data = nullptr;  // null for an absent bias
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t position_stride = 0;
  int64_t element_stride = 0;
  // Whether each position is a whole number of aligned 16-byte vectors, no stride is negative, and position_stride
  // is at most kLargestVectorisedStride.
  bool vectorised = false;

  template <class Element>
  OPSMITH_INLINE const Element* at(const Slice& slice, int position = 0) const {
    return static_cast<const Element*>(data) + slice.batch * batch_stride + slice.row * row_stride +
           slice.head * head_stride + position * position_stride;
  }
};

// What the backward pass needs of a query's softmax: P = exp(S - shift) * inverse_total, in the back end's own units.
// One log-sum-exp would not do, since beside a mask of -1e9 it rounds the total away.
struct alignas(8) Statistics {
  float shift;
  float inverse_total;
};

struct Attention {
  Type type = Type::kFloat32;
  Shape shape;
  float scale;  // 1 / √D
  Input q, k, v, mask, pair;
  void* out;
  Statistics* statistics;  // [B, N, H, L]; the forward pass may go without
};

// The outputs are contiguous. Those of the biases may be absent.
struct Gradients {
  Input d_out;
  void* dq;
  void* dk;
  void* dv;
  Floats d_mask;
  Floats d_pair;
};

// Hands out parts of the caller's workspace. One without memory only counts the bytes.
class Workspace {
 public:
  explicit Workspace(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  template <class Item>
  Item* take(int64_t count) {
    constexpr int64_t kAlignment = 64;
    const int64_t start = bytes_;
    bytes_ += ceil_div(count * static_cast<int64_t>(sizeof(Item)), kAlignment) * kAlignment;
    return memory_ == nullptr || count == 0 ? nullptr : reinterpret_cast<Item*>(memory_ + start);
  }

  int64_t bytes() const { return bytes_; }

 private:
  char* memory_;
  int64_t bytes_ = 0;
};

// `gradients` is null for the forward pass. The workspace's size depends on no output's address, only on whether the
// biases' gradients are there.
int64_t workspace_bytes(const Context& context, const Attention& job, const Gradients* gradients);
void run(const Context& context, const Attention& job, const Gradients* gradients, void* memory);

// Writes zeros: a bias's gradient when it is a sum of no terms.
void clear(const Context& context, void* memory, int64_t bytes);

}  // namespace opsmith::evoformer
