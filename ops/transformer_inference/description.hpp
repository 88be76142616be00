// The op's functions that describe a model. Each checks its arguments and returns a handle.
#pragma once

#include <memory>
#include <utility>

#include "backend.hpp"
#include "opsmith/op.hpp"

namespace opsmith::inference {

// Kernels count within an axis in 32 bits, and form offsets in 64.
inline constexpr int64_t kLargestAxis = int64_t{1} << 30;
inline constexpr int64_t kMaxHeads = 65535;
inline constexpr int64_t kMaxStepTokens = int64_t{1} << 24;

// A description that points into tensors, and so belongs to their device.
template <class Value>
class Part : public Handle {
 public:
  Part(const Context& context, Value value) : value_(std::move(value)), device_(context.device().index) {}

  const Value& on(const Context& context) const {
    require(device_ == context.device().index, "a handle was made on device ", device_,
            ", but the call runs on device ", context.device().index);
    return value_;
  }

 private:
  Value value_;
  int32_t device_;
};

class StackHandle : public Part<Stack> {
 public:
  using Part::Part;
  Stepper& stepper() const { return *stepper_; }

 private:
  std::unique_ptr<Stepper> stepper_ = make_stepper();
};

Activation activation_named(const char* name);
int64_t axis_of(const Tensor& tensor, int axis);
// The matrix in the last two of two or three axes, without a bias.
Linear first_matrix(const Tensor& weight);
Linear first_matrix(const char* format, const Tensor& codes, const Tensor& scales, int64_t columns);
MlpLayer mlp_layer(const Context& context, const Norm& input, const List<Part<Linear>>& up, const Part<Linear>& down,
                   Activation activation);

Handle* layer_norm(const Context& context, const UnalignedTensor& weight, const UnalignedTensor& bias, double epsilon);
Handle* rms_norm(const Context& context, const UnalignedTensor& weight, double epsilon);
Handle* offset_rms_norm(const Context& context, const UnalignedTensor& weight, double epsilon);
Handle* matrix(const Context& context, const UnalignedTensor& weight, const UnalignedTensor& bias);
Handle* quantized_matrix(const Context& context, const char* format, const Tensor& codes, const Tensor& scales,
                         int64_t columns, const UnalignedTensor& bias);
Handle* reordered(const Context& context, const Part<Linear>& matrix, const Tensor& input_order);
Handle* rows_of(const Context& context, const Part<Linear>& matrix, int64_t first, int64_t count);
Handle* attention_of(const Context& context, const Part<Norm>& norm, const List<Part<Linear>>& qkv,
                     const Part<Linear>& output, const List<Part<Norm>>& head_norms, int64_t heads, int64_t key_heads,
                     double scale, int64_t window);
Handle* mlp_of(const Context& context, const Part<Norm>& norm, const List<Part<Linear>>& up, const Part<Linear>& down,
               const char* activation);
Handle* partly_rotated(const Context& context, const Part<AttentionLayer>& attention, int64_t rotated);
Handle* normed_attention(const Context& context, const Part<AttentionLayer>& attention, const Part<Norm>& output_norm);
Handle* normed_mlp(const Context& context, const Part<MlpLayer>& mlp, const Part<Norm>& output_norm);
Handle* make_stack(const Context& context, const List<Part<AttentionLayer>>& attentions,
                   const List<Part<MlpLayer>>& mlps, const Part<Norm>& final_norm);
Handle* stack_without_norm(const Context& context, const List<Part<AttentionLayer>>& attentions,
                           const List<Part<MlpLayer>>& mlps);
Handle* scaled(const Context& context, const StackHandle& blocks, double table, double inputs, double residual,
               double logits);
Handle* soft_capped(const Context& context, const StackHandle& blocks, double cap);
Handle* with_local_rope(const Context& context, const StackHandle& blocks, const Tensor& frequencies, double amplitude);
Handle* language_model(const Context& context, const StackHandle& blocks, const List<Part<Linear>>& tables,
                       const List<Part<Norm>>& head_norm, const Part<Linear>& head);

}  // namespace opsmith::inference
