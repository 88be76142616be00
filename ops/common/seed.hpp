// The seed of a stochastic rounding, as an op's argument.
#pragma once

#include "common/random.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith {

// A CUDA graph replays a number as it was captured, but reads a tensor anew, so only a tensor gives it fresh draws.
class Seed {
 public:
  // A negative number asks for rounding to nearest.
  explicit Seed(int64_t number) : number_(number) {}

  // Any value of the tensor is a seed.
  explicit Seed(const Tensor& tensor) {
    require(tensor.count() == 1, tensor.name(), " must have one element, but has ", tensor.count());
    stored_ = tensor.has_type(Type::kInt64).data<int64_t>();
  }

  OPSMITH_INLINE bool stochastic() const { return number_ >= 0; }

  // Reads the device's memory, so only a kernel may call it.
  OPSMITH_INLINE RandomKey key() const {
    return RandomKey(static_cast<uint64_t>(stored_ != nullptr ? *stored_ : number_));
  }

 private:
  int64_t number_ = 0;
  const int64_t* stored_ = nullptr;
};

}  // namespace opsmith
