// Calls an op's functions by name, with C++ values.
//
//   const OpCaller op(library, resources);
//   OwnedHandle norm = op.make("rms_norm", OpCaller::view(weight, Type::kFloat32, {width}), 1e-5);
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "opsmith/tensor.hpp"
#include "runtime/named_call.hpp"

namespace opsmith::engine {

// A tensor argument. Strides count elements.
struct TensorView {
  static constexpr size_t kMaxAxes = 6;

  void* data = nullptr;
  Type type = Type::kFloat32;
  int32_t axes = 0;
  std::array<int64_t, kMaxAxes> shape{};
  std::array<int64_t, kMaxAxes> strides{};
};

class OpCaller {
 public:
  using Handles = std::vector<const runtime::OwnedHandle*>;

  OpCaller(const runtime::OpLibrary& library, const runtime::Resources& resources)
      : library_(library), resources_(resources) {}

  // Row-major, on the op's device.
  static TensorView view(void* data, Type type, std::initializer_list<int64_t> shape) {
    TensorView tensor{data, type};
    for (const int64_t size : shape) {
      for (int32_t axis = 0; axis < tensor.axes; ++axis) tensor.strides[axis] *= size;
      tensor.shape.at(tensor.axes) = size;
      tensor.strides[tensor.axes++] = 1;
    }
    return tensor;
  }

  // Absent if `data` is null.
  static std::optional<TensorView> optional_view(const void* data, Type type, std::initializer_list<int64_t> shape) {
    return data == nullptr ? std::nullopt : std::optional(view(const_cast<void*>(data), type, shape));
  }

  // An argument is a bool, int64_t, double, const char*, TensorView, a pointer to a handle, Handles, or an optional
  // tensor or a vector of tensors. Throws CallError.
  template <class... Arguments>
  runtime::Result call(std::string_view function, const Arguments&... arguments) const {
    std::array<Slot, sizeof...(Arguments)> slots;
    Slot* slot = slots.data();
    const std::array<OpsmithValue, sizeof...(Arguments)> values = {pack(arguments, *slot++)...};
    return runtime::bind_and_call(library_, runtime::function_named(library_, function), resources_, values);
  }

  // For a function that returns a handle.
  template <class... Arguments>
  runtime::OwnedHandle make(std::string_view function, const Arguments&... arguments) const {
    return std::get<runtime::OwnedHandle>(call(function, arguments...));
  }

 private:
  // What an argument's value points to.
  struct Slot {
    OpsmithTensor tensor;
    std::vector<OpsmithValue> items;
    std::vector<Slot> of_items;
  };

  static OpsmithValue pack(std::nullopt_t /*none*/, Slot& /*slot*/) { return {}; }
  static OpsmithValue pack(bool flag, Slot& /*slot*/) { return {OPSMITH_BOOL, 0, {.integer = flag ? 1 : 0}}; }
  static OpsmithValue pack(int64_t number, Slot& /*slot*/) { return {OPSMITH_INT, 0, {.integer = number}}; }
  static OpsmithValue pack(double number, Slot& /*slot*/) { return {OPSMITH_FLOAT, 0, {.real = number}}; }
  static OpsmithValue pack(const char* text, Slot& /*slot*/) { return {OPSMITH_STRING, 0, {.string = text}}; }

  static OpsmithValue pack(const runtime::OwnedHandle* handle, Slot& /*slot*/) {
    return {OPSMITH_HANDLE, 0, {.handle = const_cast<runtime::OwnedHandle*>(handle)}};
  }

  static OpsmithValue pack(const Handles& handles, Slot& slot) {
    for (const runtime::OwnedHandle* handle : handles) slot.items.push_back(pack(handle, slot));
    return {OPSMITH_LIST, std::ssize(slot.items), {.items = slot.items.data()}};
  }

  OpsmithValue pack(const TensorView& tensor, Slot& slot) const {
    const auto id = static_cast<int32_t>(tensor.type);
    const OpsmithType type = {static_cast<uint8_t>(id >> 8), static_cast<uint8_t>(id), 1};
    slot.tensor = {tensor.data, library_.device(), tensor.axes, type, tensor.shape.data(), tensor.strides.data(), 0};
    return {OPSMITH_TENSOR, 0, {.tensor = &slot.tensor}};
  }

  OpsmithValue pack(const std::optional<TensorView>& tensor, Slot& slot) const {
    return tensor ? pack(*tensor, slot) : OpsmithValue{};
  }

  OpsmithValue pack(const std::vector<TensorView>& tensors, Slot& slot) const {
    slot.of_items.resize(tensors.size());
    for (const TensorView& tensor : tensors) slot.items.push_back(pack(tensor, slot.of_items[slot.items.size()]));
    return {OPSMITH_LIST, std::ssize(slot.items), {.items = slot.items.data()}};
  }

  const runtime::OpLibrary& library_;
  runtime::Resources resources_;
};

}  // namespace opsmith::engine
