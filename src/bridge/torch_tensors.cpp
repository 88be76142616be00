#include "bridge/torch_tensors.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

namespace opsmith::bridge {
namespace {

using runtime::refuse;

constexpr uint8_t kComplexCode = 5;

// No storage is larger, so a higher address is more than an offset from null.
constexpr uint64_t kLargestStorage = uint64_t{1} << 42;

struct NamedType {
  const char* name;
  uint8_t code;
  uint8_t bits;
};

// The commonest come first. The codes without a name are DLPack's.
constexpr auto kTypes = std::to_array<NamedType>({
    {"float32", OPSMITH_TYPE_FLOAT, 32},
    {"float16", OPSMITH_TYPE_FLOAT, 16},
    {"bfloat16", OPSMITH_TYPE_BFLOAT, 16},
    {"int64", OPSMITH_TYPE_INT, 64},
    {"int32", OPSMITH_TYPE_INT, 32},
    {"bool", OPSMITH_TYPE_BOOL, 8},
    {"uint8", OPSMITH_TYPE_UINT, 8},
    {"int8", OPSMITH_TYPE_INT, 8},
    {"float64", OPSMITH_TYPE_FLOAT, 64},
    {"int16", OPSMITH_TYPE_INT, 16},
    {"uint16", OPSMITH_TYPE_UINT, 16},
    {"uint32", OPSMITH_TYPE_UINT, 32},
    {"uint64", OPSMITH_TYPE_UINT, 64},
    {"complex32", kComplexCode, 32},
    {"complex64", kComplexCode, 64},
    {"complex128", kComplexCode, 128},
    {"float8_e4m3fn", 10, 8},
    {"float8_e4m3fnuz", 11, 8},
    {"float8_e5m2", 12, 8},
    {"float8_e5m2fnuz", 13, 8},
    {"float8_e8m0fnu", 14, 8},
});

// Null if this torch has none that we can use.
const dlpack::ExchangeApi* find_exchange_api(PyObject* tensor_type) {
  const Ref capsule = optional_attribute(tensor_type, "__dlpack_c_exchange_api__");
  if (!capsule || PyCapsule_IsValid(capsule.get(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  while (api != nullptr && api->version.major != dlpack::kMajorVersion) api = api->previous;
  return api != nullptr && api->view != nullptr ? api : nullptr;
}

// Older versions of torch take one tensor, and newer ones a sequence.
bool takes_a_sequence(const Ref& increment_version) {
  try {
    call(increment_version, Ref::take(PyTuple_New(0)).get());
    return true;
  } catch (const PythonError&) {
    take_error_message();
    return false;
  }
}

std::span<const int64_t> to_integers(const Ref& tuple, Scratch& scratch) {
  const Py_ssize_t size = PyTuple_Size(tuple.get());
  if (size < 0) throw PythonError();
  const std::span integers = scratch.allocate<int64_t>(static_cast<size_t>(size));
  Py_ssize_t index = 0;
  for (int64_t& integer : integers) integer = to_integer(PyTuple_GetItem(tuple.get(), index++));
  return integers;
}

std::string text_of(const Ref& object) { return to_string(Ref::take(PyObject_Str(object.get())).get()); }

}  // namespace

TorchTensors::TorchTensors(PyObject* torch)
    : tensor_type_(attribute(torch, "Tensor")),
      parameter_type_(attribute(attribute(torch, "nn").get(), "Parameter")),
      increment_version_(attribute(attribute(torch, "_C").get(), "_increment_version")),
      increments_many_(takes_a_sequence(increment_version_)),
      exchange_(find_exchange_api(tensor_type_.get())) {
  for (const NamedType& type : kTypes) {
    if (Ref dtype = optional_attribute(torch, type.name)) {
      types_.emplace_back(std::move(dtype), OpsmithType{type.code, type.bits, 1});
    }
  }
}

bool TorchTensors::is_plain(PyObject* object) const {
  const void* type = Py_TYPE(object);
  return type == tensor_type_.get() || type == parameter_type_.get();
}

bool TorchTensors::is_tensor(PyObject* object) const {
  return PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(tensor_type_.get())) != 0;
}

TensorView TorchTensors::view(PyObject* tensor, Scratch& scratch) const {
  // Such a class gives its own meaning to every operation, and often has no memory at all.
  if (!is_plain(tensor) && attribute(tensor, "__torch_dispatch__").get() != plain_dispatch_.get()) {
    refuse("is a " + type_name(tensor) + ", which only stands for data; pass a plain tensor, such as a DTensor's " +
           "to_local()");
  }
  try {
    TensorView view{.tensor = describe(tensor, scratch), .torch_tensor = tensor};
    require_memory(tensor, view.tensor);
    const bool conjugated = view.tensor.type.code == kComplexCode && is_true(call(is_conj_, tensor));
    if (conjugated || is_true(call(is_neg_, tensor))) {
      view.torch_tensor = scratch.keep(call(resolve_neg_, call(resolve_conj_, tensor).get()));
      view.tensor = describe(view.torch_tensor, scratch);
      view.why_unwritable = "is a negated or conjugated view; pass its resolve_neg() or resolve_conj()";
    }
    return view;
  } catch (const PythonError&) {
    refuse("must be a dense tensor on the CPU or a CUDA GPU, but torch says: " + take_error_message());
  }
}

void TorchTensors::mark_written(std::span<PyObject* const> tensors) const {
  if (increments_many_) {
    call(increment_version_, to_tuple(tensors).get());
    return;
  }
  for (PyObject* tensor : tensors) {
    if (!is_true(call(is_inference_, tensor))) call(increment_version_, tensor);
  }
}

Ref TorchTensors::storage_of(PyObject* tensor) const { return call(untyped_storage_, tensor); }

OpsmithTensor TorchTensors::describe(PyObject* tensor, Scratch& scratch) const {
  if (exchange_ == nullptr) return describe_by_attributes(tensor, scratch);
  OpsmithTensor described{};
  if (exchange_->view(tensor, &described) != 0) throw PythonError();
  described.device = dlpack::backend_device(described.device);
  return described;
}

OpsmithTensor TorchTensors::describe_by_attributes(PyObject* tensor, Scratch& scratch) const {
  void* data = to_pointer(call(data_ptr_, tensor).get());
  const std::span shape = to_integers(attribute(tensor, shape_name_), scratch);
  return {.data = data,
          .device = device_of(tensor),
          .ndim = static_cast<int32_t>(shape.size()),
          .type = type_of(tensor),
          .shape = shape.data(),
          .strides = to_integers(call(stride_, tensor), scratch).data(),
          .byte_offset = 0};
}

OpsmithDevice TorchTensors::device_of(PyObject* tensor) const {
  if (is_true(attribute(tensor, is_cpu_name_))) return runtime::kCpu;
  if (!is_true(attribute(tensor, is_cuda_name_))) {
    refuse("is on " + text_of(attribute(tensor, "device")) + "; move it to the CPU or a CUDA GPU");
  }
  return {OPSMITH_DEVICE_CUDA, static_cast<int32_t>(to_integer(call(get_device_, tensor).get()))};
}

OpsmithType TorchTensors::type_of(PyObject* tensor) const {
  const Ref dtype = attribute(tensor, dtype_name_);
  for (const auto& [known, type] : types_) {
    if (known.get() == dtype.get()) return type;
  }
  refuse("is of " + text_of(dtype) + ", which DLPack has no code for; convert it to a plain type");
}

// torch reports a tensor without memory as lying at null plus its offset, so a view of one does not look null.
void TorchTensors::require_memory(PyObject* tensor, const OpsmithTensor& described) const {
  const uint64_t address = reinterpret_cast<uintptr_t>(described.data) + described.byte_offset;
  const int64_t* shape_end = described.shape + described.ndim;
  if (address >= kLargestStorage || std::find(described.shape, shape_end, 0) != shape_end) return;
  const auto offset = static_cast<uint64_t>(to_integer(call(storage_offset_, tensor).get()));
  if (address == 0 || address == offset * described.type.bits * described.type.lanes / 8) {
    refuse("has no memory: its storage was freed, or it is a placeholder; pass a tensor that holds its data");
  }
}

Ref TorchTensors::method(const char* name) const { return attribute(tensor_type_.get(), name); }

}  // namespace opsmith::bridge
