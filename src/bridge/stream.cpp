#include "bridge/stream.hpp"

namespace opsmith::bridge {
namespace {

// Null if the program has not imported it.
PyObject* imported_cupy() { return PyDict_GetItemString(PyImport_GetModuleDict(), "cupy"); }

Ref cupy_streams(const char* function) {
  const Ref module = Ref::take(PyImport_ImportModule("opsmith.cupy_streams"));
  return attribute(module.get(), function);
}

void* current_cupy_stream(int device_index) {
  return to_pointer(call(cupy_streams("current"), Ref::take(PyLong_FromLong(device_index)).get()).get());
}

void order_streams(int device_index, void* earlier, void* later) {
  if (earlier == later) return;
  call(cupy_streams("order"), Ref::take(PyLong_FromLong(device_index)).get(),
       Ref::take(PyLong_FromVoidPtr(earlier)).get(), Ref::take(PyLong_FromVoidPtr(later)).get());
}

}  // namespace

bool is_cupy_array(PyObject* object) {
  const Ref cupy = Ref::share(imported_cupy());
  const Ref type = cupy ? optional_attribute(cupy.get(), "ndarray") : Ref();
  return type && PyType_Check(type.get()) &&
         PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(type.get())) != 0;
}

CallStream::CallStream(OpsmithDevice device, ArrayOwners owners, const Torch* torch) : device_index_(device.index) {
  if (device.type != OPSMITH_DEVICE_CUDA) return;
  if (owners.cupy && !owners.others) {
    stream_ = cupy_stream_ = current_cupy_stream(device_index_);
    return;
  }
  stream_ = torch != nullptr ? torch->current_stream(device_index_) : nullptr;
  cupy_stream_ = owners.cupy ? current_cupy_stream(device_index_) : stream_;
  order_streams(device_index_, cupy_stream_, stream_);
}

void CallStream::finish() const { order_streams(device_index_, stream_, cupy_stream_); }

}  // namespace opsmith::bridge
