#include "bridge/handle_object.hpp"

#include <array>
#include <memory>
#include <utility>
#include <vector>

namespace opsmith::bridge {
namespace {

struct WrittenTensors {
  std::shared_ptr<ModuleState> state;
  Ref tuple;
};

struct HandleObject {
  PyObject base;
  runtime::OwnedHandle* handle;
  PyObject* kept;
  WrittenTensors* written;  // or null
  ArrayOwners owners;
};

HandleObject& fields(PyObject* object) { return *reinterpret_cast<HandleObject*>(object); }

// Like a tuple, a handle never changes and so needs no tp_clear: any cycle through it has a link that can be cut.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(fields(self).kept);
  Py_VISIT(tensors_written_by(self));
  Py_VISIT(Py_TYPE(self));
  return 0;
}

// In a cycle, the collector calls this while the tensors are still whole.
void finalize(PyObject* self) {
  const std::unique_ptr<WrittenTensors> written(std::exchange(fields(self).written, nullptr));
  if (written == nullptr) return;
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  try {
    std::vector<PyObject*> tensors(static_cast<size_t>(PyTuple_Size(written->tuple.get())));
    Py_ssize_t index = 0;
    for (PyObject*& tensor : tensors) tensor = PyTuple_GetItem(written->tuple.get(), index++);
    written->state->torch()->tensors().mark_written(tensors);
  } catch (const std::exception&) {
    set_python_error({});
    PyErr_WriteUnraisable(nullptr);
  }
  PyErr_Restore(type, value, traceback);
}

void deallocate(PyObject* self) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(self));
  PyObject_GC_UnTrack(self);
  finalize(self);
  delete fields(self).handle;
  Py_DecRef(fields(self).kept);
  PyObject_GC_Del(self);
  Py_DecRef(type);
}

}  // namespace

Ref make_handle_type() {
  auto slots = std::to_array<PyType_Slot>({
      {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
      {Py_tp_finalize, reinterpret_cast<void*>(finalize)},
      {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
      {0, nullptr},
  });
  PyType_Spec spec = {
      "opsmith._bridge.Handle", sizeof(HandleObject), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
      slots.data()};
  return Ref::take(PyType_FromSpec(&spec));
}

Ref wrap_handle(const std::shared_ptr<ModuleState>& state, runtime::OwnedHandle handle, Ref kept, ArrayOwners owners,
                std::span<PyObject* const> written) {
  auto owned = std::make_unique<runtime::OwnedHandle>(std::move(handle));
  Ref object = Ref::take(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(state->handle_type()), 0));
  fields(object.get()).handle = owned.release();
  fields(object.get()).kept = kept.release();
  fields(object.get()).owners = owners;
  if (!written.empty()) fields(object.get()).written = new WrittenTensors{state, to_tuple(written)};
  return object;
}

const runtime::OwnedHandle* unwrap_handle(PyObject* type, PyObject* object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type ? fields(object).handle : nullptr;
}

ArrayOwners owners_behind(PyObject* handle) { return fields(handle).owners; }

PyObject* tensors_written_by(PyObject* handle) {
  return fields(handle).written != nullptr ? fields(handle).written->tuple.get() : nullptr;
}

}  // namespace opsmith::bridge
