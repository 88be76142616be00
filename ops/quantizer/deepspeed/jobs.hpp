// What each back end does for DeepSpeed's integer layouts. A job has been checked, and its arrays are contiguous.
#pragma once

#include "common/seed.hpp"
#include "deepspeed/coding.hpp"
#include "opsmith/op.hpp"

namespace opsmith::deepspeed {

struct Groups {
  int64_t count = 0;
  int64_t length = 0;

  OPSMITH_INLINE int64_t values() const { return count * length; }
};

// The order in which ZeRO++ sends groups.
struct Swizzle {
  int64_t pipeline = 1;
  int64_t nodes = 1;
  int64_t devices = 1;
  int64_t neighbours = 1;  // groups that stay together

  template <class Index>
  OPSMITH_INLINE Index destination(Index group) const {
    if (pipeline == 1 && nodes == 1) return group;
    const auto size = [](int64_t value) { return static_cast<Index>(value); };
    const Index slice = group / size(neighbours);
    const Index rank = slice / size(pipeline);
    const Index stage = slice % size(pipeline);
    const Index moved = (stage * size(devices) + rank % size(devices)) * size(nodes) + rank / size(devices);
    return moved * size(neighbours) + group % size(neighbours);
  }
};

// Encoded tensors of one size, end to end. Their sum is taken in float32: `code * step` of each part in turn, fused,
// and last the sum of their offsets. A job that is `in_float16` adds them with `add_in_float16` instead.
struct Parts {
  const uint8_t* codes = nullptr;
  const float* params = nullptr;
  int count = 0;
  Groups groups;  // of each part
};

// Encodes `x` or, if there are parts, their sum.
struct EncodeJob {
  Coding coding;
  Groups groups;
  Floats x;
  Parts parts;
  Swizzle swizzle;
  Floats error;  // optional; in the order of the output
  float error_beta;
  // LoCo on float16 tensors, the only ones that DeepSpeed takes. As there, every sum and every decoded value is rounded
  // to float16, so the residual is the one that the receiver of float16 values is left with.
  bool in_float16;
  uint8_t* codes;
  float* params;

  OPSMITH_INLINE float rounded(float value) const { return in_float16 ? to_float16(value) : value; }
};

// The codes are unsigned if there are `scales` and `minima` in place of `params`.
struct DecodeJob {
  Coding coding;
  Groups groups;
  const uint8_t* codes;
  const float* params;
  const Float16* scales;
  const Float16* minima;
  Floats out;
};

struct RoundJob {
  Coding coding;
  Groups groups;
  Floats x;
  Seed seed;
};

// An EncodeJob has one group or more, and the others have one value or more.
void run(const Context& context, const EncodeJob& job);
void run(const Context& context, const DecodeJob& job);
void run(const Context& context, const RoundJob& job);

}  // namespace opsmith::deepspeed
