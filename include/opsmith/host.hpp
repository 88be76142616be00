// Ops for a C++17 program, with no Python. Link the CMake target opsmith::opsmith; docs/cpp.md is the manual.
//
//   const opsmith::host::Op op("path/to/folder");
//   op.call("scale", Tensor(x.data(), {3}), Tensor(out.data(), {3}), 2.0);
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "opsmith/host_abi.h"
#include "opsmith/tensor.hpp"

namespace opsmith::host {

// The one exception type.
class Error : public std::runtime_error {
 public:
  Error(int32_t status, const std::string& message) : std::runtime_error(message), status_(status) {}

  // OPSMITH_INVALID_ARGUMENT, OPSMITH_OUT_OF_MEMORY or OPSMITH_FAILED.
  int32_t status() const { return status_; }

 private:
  int32_t status_;
};

using Device = OpsmithDevice;
constexpr Device cpu() { return {OPSMITH_DEVICE_CPU, 0}; }
constexpr Device cuda(int32_t index = 0) { return {OPSMITH_DEVICE_CUDA, index}; }

namespace detail {

class Packer;

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(OPSMITH_INVALID_ARGUMENT, message);
}

template <class Element>
constexpr Type type_of() {
  static_assert(std::is_arithmetic_v<Element>, "give the element type: Tensor(data, Type::kFloat16, shape)");
  if (std::is_same_v<Element, bool>) return Type::kBool;
  const int integer = std::is_signed_v<Element> ? OPSMITH_TYPE_INT : OPSMITH_TYPE_UINT;
  return static_cast<Type>(type_id(std::is_integral_v<Element> ? integer : OPSMITH_TYPE_FLOAT, 8 * sizeof(Element)));
}

}  // namespace detail

// A view of the caller's memory, row-major unless it is given strides. No op may write one made from a const pointer.
class Tensor {
 public:
  template <class Element>
  Tensor(Element* data, std::vector<int64_t> shape, Device device = cpu())
      : Tensor(data, detail::type_of<std::remove_const_t<Element>>(), std::move(shape), device) {}

  template <class Element>
  Tensor(Element* data, Type type, std::vector<int64_t> shape, Device device = cpu())
      : data_(data), writable_(!std::is_const_v<Element>), type_(type), device_(device), shape_(std::move(shape)) {
    strides_.resize(shape_.size());
    int64_t count = 1;
    for (size_t axis = shape_.size(); axis-- > 0; count *= shape_[axis]) {
      detail::require(shape_[axis] >= 0, "a tensor's sizes must not be negative");
      detail::require(count == 0 || shape_[axis] <= INT64_MAX / count, "a tensor's size must fit in 64 bits");
      strides_[axis] = count;
    }
  }

  // Strides count elements.
  [[nodiscard]] Tensor with_strides(std::vector<int64_t> strides) const {
    detail::require(strides.size() == shape_.size(), "a tensor needs one stride for each axis");
    Tensor strided = *this;
    strided.strides_ = std::move(strides);
    return strided;
  }

 private:
  friend class detail::Packer;

  const void* data_;
  bool writable_;
  Type type_;
  Device device_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
};

// What an op keeps between calls; copies share it. It keeps alive its op's code and the handles that it was made from,
// but the memory of the tensors that it was made from is the caller's to keep.
class Handle {
 public:
  explicit operator bool() const { return raw_ != nullptr; }

 private:
  friend class detail::Packer;

  std::shared_ptr<void> raw_;
};

namespace detail {

// Turns one call's arguments into values, which point into them and into this object.
class Packer {
 public:
  OpsmithValue pack(std::nullopt_t /*none*/) { return {}; }
  OpsmithValue pack(std::nullptr_t /*none*/) { return {}; }

  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  OpsmithValue pack(Number number) {
    OpsmithValue value = of_kind(std::is_same_v<Number, bool> ? OPSMITH_BOOL : OPSMITH_INT);
    if constexpr (std::is_floating_point_v<Number>) {
      value.kind = OPSMITH_FLOAT;
      value.as.real = static_cast<double>(number);
    } else {
      value.as.integer = static_cast<int64_t>(+number);
      require(std::is_signed_v<Number> || value.as.integer >= 0, "an int argument must fit in an int64_t");
    }
    return value;
  }

  OpsmithValue pack(const char* text) {
    OpsmithValue value = of_kind(text != nullptr ? OPSMITH_STRING : OPSMITH_NONE);
    value.as.string = text;
    return value;
  }

  OpsmithValue pack(const std::string& text) { return pack(c_string(text)); }

  OpsmithValue pack(const Tensor& tensor) {
    const auto type = static_cast<int>(tensor.type_);
    OpsmithValue value = of_kind(tensor.writable_ ? int32_t{OPSMITH_TENSOR} : int32_t{OPSMITH_CONST_TENSOR});
    value.as.tensor = keep(OpsmithTensor{const_cast<void*>(tensor.data_),
                                         tensor.device_,
                                         static_cast<int32_t>(tensor.shape_.size()),
                                         {static_cast<uint8_t>(type >> 8), static_cast<uint8_t>(type), 1},
                                         tensor.shape_.data(),
                                         tensor.strides_.data(),
                                         0});
    return value;
  }

  OpsmithValue pack(const Handle& handle) {
    OpsmithValue value = of_kind(handle ? OPSMITH_HANDLE : OPSMITH_NONE);
    value.as.handle = handles_.emplace_back(handle.raw_).get();
    return value;
  }

  template <class Item>
  OpsmithValue pack(const std::optional<Item>& item) {
    return item ? pack(*item) : OpsmithValue{};
  }

  template <class Item>
  OpsmithValue pack(const std::vector<Item>& list) {
    std::vector<OpsmithValue> items;
    items.reserve(list.size());
    for (const Item& item : list) items.push_back(pack(item));
    OpsmithValue value = of_kind(OPSMITH_LIST);
    value.count = static_cast<int64_t>(items.size());
    value.as.items = keep(std::move(items))->data();
    return value;
  }

  Handle adopt(void* raw) {
    Handle handle;
    handle.raw_.reset(raw, [parents = std::move(handles_)](void* own) { opsmith_destroy_handle(own); });
    return handle;
  }

  static const char* c_string(const std::string& text) {
    require(text.find('\0') == std::string::npos, "a string holds a null character, which would cut it short");
    return text.c_str();
  }

  static OpsmithValue of_kind(int32_t kind) { return {kind, 0, {}}; }

 private:
  template <class Part>
  const Part* keep(Part part) {
    return static_cast<Part*>(parts_.emplace_back(std::make_shared<Part>(std::move(part))).get());
  }

  std::vector<std::shared_ptr<void>> parts_;
  std::vector<std::shared_ptr<void>> handles_;
};

template <class Result>
constexpr int32_t kind_of() {
  if (std::is_same_v<Result, bool>) return OPSMITH_BOOL;
  if (std::is_same_v<Result, int64_t>) return OPSMITH_INT;
  if (std::is_same_v<Result, double>) return OPSMITH_FLOAT;
  return std::is_same_v<Result, Handle> ? OPSMITH_HANDLE : OPSMITH_NONE;
}

using LineReader = std::function<void(const char* line)>;

inline OpsmithSink sink_of(LineReader& reader) {
  const auto tell = [](const char* line, void* closure) noexcept { (*static_cast<LineReader*>(closure))(line); };
  return reader ? OpsmithSink{tell, &reader} : OpsmithSink{};
}

// Calls action(sink for the message), and throws if the status that it returns says so.
template <class Action>
void throw_on_failure(Action action) {
  std::string message;
  const auto write = [](const char* text, void* closure) noexcept { *static_cast<std::string*>(closure) = text; };
  if (const int32_t status = action(OpsmithSink{write, &message}); status != OPSMITH_OK) throw Error(status, message);
}

}  // namespace detail

// One op on one device. Copies share it, and any number of threads may call it at once.
class Op {
 public:
  using Progress = detail::LineReader;

  // Opens a bundled op or the op in a folder, and builds it if no cache has it. `progress` must not throw.
  explicit Op(const std::string& name_or_folder, Device device = cpu(), Progress progress = {}) {
    const OpsmithSink sink = detail::sink_of(progress);
    const char* name = detail::Packer::c_string(name_or_folder);
    OpsmithOp* raw = nullptr;
    detail::throw_on_failure([&](OpsmithSink error) { return opsmith_open(name, device, sink, &raw, error); });
    raw_.reset(raw, opsmith_close);
  }

  // Declared so that a move copies, and no Op is ever empty.
  Op(const Op&) = default;
  Op& operator=(const Op&) = default;

  // The same op, with its calls queued on that cudaStream_t in place of the default stream.
  [[nodiscard]] Op on_stream(void* stream) const {
    Op copy = *this;
    copy.stream_ = stream;
    return copy;
  }

  // An argument is a Tensor, a Handle, a bool, a number, a string, std::nullopt, or a std::optional or std::vector of
  // those.
  template <class Result = void, class... Arguments>
  Result call(const std::string& function, const Arguments&... arguments) const {
    constexpr int32_t kKind = detail::kind_of<Result>();
    static_assert(std::is_void_v<Result> || kKind != OPSMITH_NONE, "a result is bool, int64_t, double or Handle");
    const char* name = detail::Packer::c_string(function);
    [[maybe_unused]] detail::Packer packer;
    const std::array<OpsmithValue, sizeof...(Arguments)> values = {packer.pack(arguments)...};
    OpsmithValue result = detail::Packer::of_kind(kKind);
    detail::throw_on_failure([&](OpsmithSink error) {
      return opsmith_call(raw_.get(), name, stream_, values.data(), sizeof...(Arguments), &result, error);
    });
    if constexpr (kKind == OPSMITH_HANDLE) return packer.adopt(result.as.handle);
    if constexpr (kKind == OPSMITH_FLOAT) return result.as.real;
    if constexpr (kKind == OPSMITH_INT || kKind == OPSMITH_BOOL) return static_cast<Result>(result.as.integer);
  }

 private:
  std::shared_ptr<OpsmithOp> raw_;
  void* stream_ = nullptr;
};

}  // namespace opsmith::host
