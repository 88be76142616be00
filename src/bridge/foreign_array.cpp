#include "bridge/foreign_array.hpp"

#include "bridge/dlpack.hpp"
#include "bridge/stream.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::bridge {
namespace {

using runtime::refuse;

// The protocol's name for the null stream, since 0 would be ambiguous.
constexpr long kLegacyDefaultStream = 1;
constexpr long kNoOrdering = -1;

Ref stream_argument(PyObject* array, const Torch* torch) {
  const Ref place = call(attribute(array, "__dlpack_device__"));
  OpsmithDevice memory{};
  if (PyArg_ParseTuple(place.get(), "ii", &memory.type, &memory.index) == 0) throw PythonError();
  const OpsmithDevice device = dlpack::backend_device(memory);
  if (device.type == OPSMITH_DEVICE_CPU) return Ref::share(Py_None);
  void* stream = torch != nullptr ? torch->current_stream(device.index) : nullptr;
  return Ref::take(stream != nullptr ? PyLong_FromVoidPtr(stream) : PyLong_FromLong(kLegacyDefaultStream));
}

Ref export_capsule(PyObject* array, const Ref& stream) {
  const Ref method = attribute(array, "__dlpack__");
  const Ref no_positionals = Ref::take(PyTuple_New(0));
  const Ref keywords =
      Ref::take(Py_BuildValue("{s:O,s:(II)}", "stream", stream.get(), "max_version", dlpack::kMajorVersion, 0U));
  PyObject* capsule = PyObject_Call(method.get(), no_positionals.get(), keywords.get());
  if (capsule == nullptr && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
    // A producer from before DLPack 1.0.
    PyErr_Clear();
    if (PyDict_DelItemString(keywords.get(), "max_version") != 0) throw PythonError();
    capsule = PyObject_Call(method.get(), no_positionals.get(), keywords.get());
  }
  return Ref::take(capsule);
}

TensorView view_capsule(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    return {.tensor = *static_cast<const OpsmithTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))};
  }
  const auto* held = static_cast<const dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (held == nullptr) throw PythonError();
  if (held->version.major != dlpack::kMajorVersion) {
    refuse("uses DLPack " + std::to_string(held->version.major) + ", but 1 was asked for; upgrade opsmith");
  }
  TensorView view{.tensor = held->tensor};
  if ((held->flags & dlpack::kReadOnlyFlag) != 0) view.why_unwritable = "is read-only; pass a writable array";
  if ((held->flags & dlpack::kCopiedFlag) != 0) view.why_unwritable = "was exported as a copy; pass a plain array";
  return view;
}

const int64_t* row_major_strides(const OpsmithTensor& tensor, Scratch& scratch) {
  const std::span strides = scratch.allocate<int64_t>(static_cast<size_t>(tensor.ndim));
  int64_t step = 1;
  for (size_t axis = strides.size(); axis-- > 0;) {
    strides[axis] = step;
    step *= tensor.shape[axis];
  }
  return strides.data();
}

}  // namespace

bool is_foreign_array(PyObject* object) { return static_cast<bool>(optional_attribute(object, "__dlpack__")); }

TensorView view_foreign_array(PyObject* array, const Torch* torch, Scratch& scratch) {
  try {
    const bool from_cupy = is_cupy_array(array);
    const Ref stream = from_cupy ? Ref::take(PyLong_FromLong(kNoOrdering)) : stream_argument(array, torch);
    // The capsule is never marked as used, so its own destructor gives the memory back.
    TensorView view = view_capsule(scratch.keep(export_capsule(array, stream)));
    view.from_cupy = from_cupy;
    view.tensor.device = dlpack::backend_device(view.tensor.device);
    if (view.tensor.strides == nullptr) view.tensor.strides = row_major_strides(view.tensor, scratch);
    return view;
  } catch (const PythonError&) {
    refuse("cannot be shared through DLPack (" + take_error_message() + "); pass a plain, writable copy");
  }
}

}  // namespace opsmith::bridge
