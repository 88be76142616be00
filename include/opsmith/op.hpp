// All that an op includes: it turns plain C++ functions into the table of abi.h.
//
//   void scale(const opsmith::Context& context, const opsmith::Tensor& x, const opsmith::Tensor& out, double factor);
//   OPSMITH_OP(opsmith::function<scale>("scale", "(Tensor x, Tensor! out, float factor)"))
//
// Every op compiles this header, so it keeps to the cheapest parts of the standard library.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>

#include "opsmith/abi.h"
#include "opsmith/error.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith {

class Context {
 public:
  explicit Context(const OpsmithContext& raw) : raw_(raw) {}

  OpsmithDevice device() const { return raw_.device; }
  void* stream() const { return raw_.stream; }
  int isa() const { return raw_.isa; }
  int threads() const { return raw_.threads; }

  // Calls body(begin, end) on ranges that cover [0, count). The body must not throw.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, Body body) const {
    const OpsmithTask task = [](int64_t begin, int64_t end, void* closure) {
      (*static_cast<Body*>(closure))(begin, end);
    };
    if (count > 0) raw_.parallel_for(raw_.pool, count, grain, task, &body);
  }

 private:
  const OpsmithContext& raw_;
};

// The base of whatever an op keeps between calls. A function makes one by returning a pointer from `new`, and takes
// one as a reference to the derived class.
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  virtual ~Handle() = default;
};

// A tensor argument that on the CPU may start at any byte, as weights that are mapped from a safetensors file do.
struct UnalignedTensor : Tensor {};

template <class Item>
class List;

namespace detail {

// One argument on its way from a tagged value to a C++ type.
struct Argument {
  const OpsmithContext* context;
  const OpsmithValue* value;
  Tensor::Name name;
  bool optional;

  void expect(int32_t kind, const char* what) const { require(value->kind == kind, name.text, " must be ", what); }

  Tensor tensor(bool any_address = false) const {
    if (optional && value->kind == OPSMITH_NONE) return {};
    expect(OPSMITH_TENSOR, "a tensor");
    const OpsmithTensor& raw = *value->as.tensor;
    const Tensor view(&raw, name);
    require(raw.device.type == context->device.type && raw.device.index == context->device.index, name.text,
            " is not on the device that the call runs on");
    require(raw.type.lanes == 1 && raw.type.bits > 0, name.text, " must have scalar elements");
    require(raw.data != nullptr || view.count() == 0, name.text, " has no memory");
    const auto alignment = static_cast<uintptr_t>(any_address ? 1 : size_of(view.type()));
    require(reinterpret_cast<uintptr_t>(view.data()) % alignment == 0, name.text,
            " is not aligned to its element size");
    return view;
  }

  template <class Wanted>
  decltype(auto) as() const {
    if constexpr (std::is_same_v<Wanted, Tensor>) {
      return tensor();
    } else if constexpr (std::is_same_v<Wanted, UnalignedTensor>) {
      return UnalignedTensor{tensor(context->device.type == OPSMITH_DEVICE_CPU)};
    } else if constexpr (std::is_same_v<Wanted, bool>) {
      expect(OPSMITH_BOOL, "a bool");
      return value->as.integer != 0;
    } else if constexpr (std::is_same_v<Wanted, int64_t>) {
      expect(OPSMITH_INT, "an integer");
      return int64_t{value->as.integer};
    } else if constexpr (std::is_same_v<Wanted, double>) {
      if (value->kind != OPSMITH_INT) expect(OPSMITH_FLOAT, "a number");
      return value->kind == OPSMITH_INT ? static_cast<double>(value->as.integer) : value->as.real;
    } else if constexpr (std::is_same_v<Wanted, const char*>) {
      expect(OPSMITH_STRING, "a string");
      return static_cast<const char*>(value->as.string);
    } else if constexpr (std::is_base_of_v<Handle, Wanted>) {
      expect(OPSMITH_HANDLE, "a handle");
      auto* derived = dynamic_cast<Wanted*>(static_cast<Handle*>(value->as.handle));
      if (derived == nullptr) reject(name.text, " is a handle of another kind");
      return *derived;
    } else {
      expect(OPSMITH_LIST, "a list");
      return Wanted(*this);
    }
  }
};

// Reads the next "Type name" of a signature and moves `cursor` past it.
inline Argument next_argument(const char*& cursor, const OpsmithContext* context, const OpsmithValue* value) {
  Argument argument{context, value, {}, false};
  const char* name = cursor;
  for (; *cursor != '\0' && *cursor != ',' && *cursor != ')'; ++cursor) {
    if (*cursor == '?') argument.optional = true;
    if (*cursor == ' ') name = cursor + 1;
  }
  const auto length = static_cast<size_t>(cursor - name);
  std::memcpy(argument.name.text, name, length < sizeof(Tensor::Name) ? length : sizeof(Tensor::Name) - 1);
  if (*cursor == ',') ++cursor;
  return argument;
}

// Makes "x" into "x[12]". snprintf would take longer than all the checks of a list's item.
inline void append_index(Tensor::Name& name, int64_t index) {
  constexpr size_t kMostDigits = 10;
  char digits[kMostDigits];
  size_t count = 0;
  for (auto rest = static_cast<uint32_t>(index); count == 0 || rest != 0; rest /= 10)
    digits[count++] = static_cast<char>('0' + rest % 10);
  char* end = name.text;
  while (*end != '\0' && end < name.text + sizeof name.text - sizeof "[]" - kMostDigits) ++end;
  *end++ = '[';
  while (count > 0) *end++ = digits[--count];
  std::memcpy(end, "]", sizeof "]");
}

template <class Result>
OpsmithValue to_value(Result result) {
  OpsmithValue value{};
  if constexpr (std::is_pointer_v<Result>) {
    value.kind = OPSMITH_HANDLE;
    value.as.handle = static_cast<Handle*>(result);
  } else if constexpr (std::is_floating_point_v<Result>) {
    value.kind = OPSMITH_FLOAT;
    value.as.real = result;
  } else {
    value.kind = std::is_same_v<Result, bool> ? OPSMITH_BOOL : OPSMITH_INT;
    value.as.integer = result;
  }
  return value;
}

template <class Result, class... Parameters, size_t... Index>
OpsmithValue invoke(Result (*body)(const Context&, Parameters...), const char* signature, const OpsmithContext* context,
                    [[maybe_unused]] const OpsmithValue* values, std::index_sequence<Index...> /*indices*/) {
  [[maybe_unused]] const char* cursor = signature;
  [[maybe_unused]] const Argument arguments[] = {next_argument(cursor, context, values + Index)..., Argument{}};
  if constexpr (std::is_void_v<Result>) {
    body(Context(*context), arguments[Index].template as<std::remove_cvref_t<Parameters>>()...);
    return OpsmithValue{};
  } else {
    return to_value(body(Context(*context), arguments[Index].template as<std::remove_cvref_t<Parameters>>()...));
  }
}

template <class Result, class... Parameters>
constexpr int32_t arity(Result (* /*body*/)(const Context&, Parameters...)) {
  return static_cast<int32_t>(sizeof...(Parameters));
}

inline int32_t fail(const OpsmithContext* context, int32_t status, const char* message) {
  std::snprintf(context->error, static_cast<size_t>(context->error_capacity), "%s", message);
  return status;
}

inline void destroy_handle(void* handle) { delete static_cast<Handle*>(handle); }

#if defined(__CUDACC__) || defined(OPSMITH_BACKEND_CUDA)
inline constexpr int32_t kBackendDevice = OPSMITH_DEVICE_CUDA;
#else
inline constexpr int32_t kBackendDevice = OPSMITH_DEVICE_CPU;
#endif

template <auto Body>
int32_t entry(const OpsmithContext* context, const OpsmithValue* values, int32_t count, OpsmithValue* result);

}  // namespace detail

// A list argument. Each item is checked as it is read.
template <class Item>
class List {
 public:
  explicit List(const detail::Argument& list) : list_(list) {}

  int64_t size() const { return list_.value->count; }

  decltype(auto) operator[](int64_t index) const {
    require(index >= 0 && index < size(), list_.name.text, " has ", size(), " items, which is too few");
    detail::Argument item = list_;
    item.value = list_.value->as.items + index;
    detail::append_index(item.name, index);
    return item.as<Item>();
  }

 private:
  detail::Argument list_;
};

// One row of the table. Body takes a `const Context&`, then one parameter for each in the signature: Tensor, bool,
// int64_t, double, const char*, a List of those, or a reference to a class derived from Handle.
template <auto Body>
constexpr OpsmithFunction function(const char* name, const char* signature) {
  return {name, signature, detail::entry<Body>};
}

}  // namespace opsmith

extern "C" OPSMITH_EXPORT const OpsmithTable* opsmith_table();

template <auto Body>
int32_t opsmith::detail::entry(const OpsmithContext* context, const OpsmithValue* values, int32_t count,
                               OpsmithValue* result) {
  try {
    const OpsmithEntry self = entry<Body>;
    const OpsmithFunction* row = opsmith_table()->functions;
    while (row->entry != self) ++row;
    require(context->device.type == kBackendDevice, row->name, " was called on the back end of another device");
    require(count == arity(Body), row->name, " takes ", arity(Body), " arguments, but got ", count);
    *result = detail::invoke(Body, row->signature, context, values, std::make_index_sequence<arity(Body)>{});
    return OPSMITH_OK;
  } catch (const OpError& error) {
    return fail(context, error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return fail(context, OPSMITH_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return fail(context, OPSMITH_FAILED, error.what());
  } catch (...) {
    return fail(context, OPSMITH_FAILED, "unknown exception");
  }
}

// Defines the library's table. Use it once for each back end, outside any namespace.
#define OPSMITH_OP(...)                                                                                     \
  extern "C" OPSMITH_EXPORT const OpsmithTable* opsmith_table() {                                           \
    static constexpr OpsmithFunction kFunctions[] = {__VA_ARGS__};                                          \
    static constexpr OpsmithTable kTable = {OPSMITH_ABI_VERSION,                                            \
                                            static_cast<int32_t>(sizeof kFunctions / sizeof kFunctions[0]), \
                                            kFunctions, opsmith::detail::destroy_handle};                   \
    return &kTable;                                                                                         \
  }
