// The statistics that GPTQ needs of the inputs that some matrices share, with a place on the device for the inputs.
#pragma once

#include <cstdint>
#include <optional>

#include "engine/op_call.hpp"
#include "engine/weights.hpp"
#include "runtime/memory.hpp"

namespace opsmith::engine {

class Hessian {
 public:
  Hessian(const OpCaller& quantizer, runtime::Allocator& allocator, int64_t width, int64_t max_tokens)
      : quantizer_(quantizer),
        width_(width),
        inputs_(allocator.allocate(max_tokens * width * sizeof(float))),
        size_(std::get<int64_t>(quantizer.call("hessian_size", inputs(1)))),
        memory_(allocator.allocate(size_ * sizeof(float))) {}

  TensorView inputs(int64_t tokens) const { return OpCaller::view(inputs_.get(), Type::kFloat32, {tokens, width_}); }

  // Adds the first `tokens` inputs.
  void accumulate(int64_t tokens) {
    if (!handle_)
      handle_.emplace(quantizer_.make("hessian", OpCaller::view(memory_.get(), Type::kFloat32, {size_}), width_));
    quantizer_.call("accumulate", &*handle_, inputs(tokens));
  }

  void clear() { handle_.reset(); }

  // Replaces the codes and scales of `coded`, unless there have been no inputs.
  void encode(const Weight& floats, const Weight& coded) const {
    if (!handle_) return;
    quantizer_.call("encode_calibrated", coded.quantization->format,
                    OpCaller::view(floats.data, floats.type, {coded.rows(), coded.columns()}),
                    coded.quantization->group_size,
                    OpCaller::view(coded.data, Type::kUint8, {coded.rows(), coded.row_bytes()}),
                    OpCaller::view(coded.scales, Type::kFloat32, {coded.rows(), coded.groups()}), &*handle_);
  }

 private:
  const OpCaller& quantizer_;
  int64_t width_;
  runtime::Buffer inputs_;
  int64_t size_;
  runtime::Buffer memory_;
  std::optional<runtime::OwnedHandle> handle_;
};

}  // namespace opsmith::engine
