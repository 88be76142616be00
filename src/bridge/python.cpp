#include "bridge/python.hpp"

#include <chrono>
#include <new>
#include <thread>

#include "runtime/call_error.hpp"

namespace opsmith::bridge {
namespace {

PyObject* exception_for(int32_t status) {
  switch (status) {
    case OPSMITH_INVALID_ARGUMENT: return PyExc_ValueError;
    case OPSMITH_OUT_OF_MEMORY: return PyExc_MemoryError;
    default: return PyExc_RuntimeError;
  }
}

// "%s" replaces what is not UTF-8.
void set_error(PyObject* type, const std::string& prefix, const char* message) {
  PyErr_Format(type, "%s%s", prefix.c_str(), message);
}

}  // namespace

Ref interned(const char* text) { return Ref::take(PyUnicode_InternFromString(text)); }

Ref attribute(PyObject* object, const char* name) { return Ref::take(PyObject_GetAttrString(object, name)); }

Ref attribute(PyObject* object, const Ref& name) { return Ref::take(PyObject_GetAttr(object, name.get())); }

Ref optional_attribute(PyObject* object, const char* name) {
  PyObject* found = PyObject_GetAttrString(object, name);
  if (found != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return Ref::take(found);
  PyErr_Clear();
  return {};
}

bool is_true(const Ref& object) { return object.get() == Py_True; }

long long to_integer(PyObject* object) {
  const long long value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

void* to_pointer(PyObject* address) {
  void* pointer = PyLong_AsVoidPtr(address);
  if (pointer == nullptr && PyErr_Occurred() != nullptr) throw PythonError();
  return pointer;
}

std::string to_string(PyObject* text) {
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
  if (bytes == nullptr) throw PythonError();
  return {bytes, static_cast<size_t>(size)};
}

Ref to_tuple(std::span<PyObject* const> items) {
  Ref tuple = Ref::take(PyTuple_New(static_cast<Py_ssize_t>(items.size())));
  Py_ssize_t index = 0;
  for (PyObject* item : items) PyTuple_SetItem(tuple.get(), index++, Ref::share(item).release());
  return tuple;
}

std::string type_name(PyObject* object) {
  return to_string(attribute(Ref::take(PyObject_Type(object)).get(), "__name__").get());
}

Ref take_exception() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  return Ref::take(value);
}

std::string take_error_message() {
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0 || PyErr_ExceptionMatches(PyExc_MemoryError) != 0) {
    throw PythonError();
  }
  const std::string message = to_string(Ref::take(PyObject_Str(take_exception().get())).get());
  return message.substr(0, message.find('\n'));
}

void raise(PyObject* type, const std::string& message) {
  set_error(type, {}, message.c_str());
  throw PythonError();
}

void set_python_error(const std::string& prefix) noexcept {
  try {
    throw;
  } catch (const PythonError&) {
    return;
  } catch (const runtime::CallError& error) {
    set_error(exception_for(error.status()), prefix, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    set_error(PyExc_RuntimeError, prefix, error.what());
  }
}

void ReleasedGil::reacquire() const {
  // Before 3.14, Python ends a daemon thread that asks for the GIL at exit by unwinding it. Our destructors would then
  // run without the GIL, so the thread is parked instead, as 3.14 does.
  struct Parking {
    bool unwinding = true;
    ~Parking() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } parking;
  PyEval_RestoreThread(thread_);
  parking.unwinding = false;
}

}  // namespace opsmith::bridge
