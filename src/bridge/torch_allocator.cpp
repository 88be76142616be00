#include "bridge/torch_allocator.hpp"

#include <utility>

namespace opsmith::bridge {

runtime::Buffer TorchAllocator::buffer(size_t bytes, PyObject* on_host) {
  const HeldGil gil;
  PyObject* result = PyObject_CallFunction(allocate_.get(), "KO", static_cast<unsigned long long>(bytes), on_host);
  // A signal's handler may raise anything.
  if (result == nullptr && PyErr_ExceptionMatches(PyExc_RuntimeError) != 0) {
    kept_ = take_exception();
    throw runtime::CallError(OPSMITH_OUT_OF_MEMORY, "torch has no more memory");
  }
  Ref pair = Ref::take(result);
  auto* start = static_cast<std::byte*>(to_pointer(PyTuple_GetItem(pair.get(), 1)));
  return {start, [owner = pair.release()](std::byte* /*start*/) {
            const HeldGil held;
            Py_DecRef(owner);
          }};
}

void TorchAllocator::raise_kept() {
  const Ref error = std::exchange(kept_, {});
  if (!error) return;
  PyErr_SetObject(Ref::take(PyObject_Type(error.get())).get(), error.get());
  throw PythonError();
}

}  // namespace opsmith::bridge
