#include "bridge/handle_object.hpp"

#include <array>
#include <memory>
#include <utility>

namespace opsmith::bridge {
namespace {

struct HandleObject {
  PyObject base;
  runtime::OwnedHandle* handle;
  PyObject* kept;
  ArrayOwners owners;
};

HandleObject& fields(PyObject* object) { return *reinterpret_cast<HandleObject*>(object); }

// Like a tuple, a handle never changes and so needs no tp_clear: any cycle through it has a link that can be cut.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(fields(self).kept);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void deallocate(PyObject* self) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(self));
  PyObject_GC_UnTrack(self);
  delete fields(self).handle;
  Py_DecRef(fields(self).kept);
  PyObject_GC_Del(self);
  Py_DecRef(type);
}

}  // namespace

Ref make_handle_type() {
  auto slots = std::to_array<PyType_Slot>({
      {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
      {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
      {0, nullptr},
  });
  PyType_Spec spec = {
      "opsmith._bridge.Handle", sizeof(HandleObject), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
      slots.data()};
  return Ref::take(PyType_FromSpec(&spec));
}

Ref wrap_handle(PyObject* type, runtime::OwnedHandle handle, Ref kept, ArrayOwners owners) {
  auto owned = std::make_unique<runtime::OwnedHandle>(std::move(handle));
  Ref object = Ref::take(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
  fields(object.get()).handle = owned.release();
  fields(object.get()).kept = kept.release();
  fields(object.get()).owners = owners;
  return object;
}

const runtime::OwnedHandle* unwrap_handle(PyObject* type, PyObject* object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type ? fields(object).handle : nullptr;
}

ArrayOwners owners_behind(PyObject* handle) { return fields(handle).owners; }

}  // namespace opsmith::bridge
