// CPython's limited API with C++ lifetimes and errors.
//
// Py_RETURN_NONE and its kin are never used: from 3.12's headers they take no reference, which crashes 3.10.
#pragma once

#include <Python.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace opsmith::bridge {

// Unwinds to the module's boundary while a Python exception is set.
struct PythonError : std::exception {};

// An owned reference, or null.
class Ref {
 public:
  Ref() = default;
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_DecRef(object_); }

  // Takes what an API function returned, and throws if that is null.
  static Ref take(PyObject* result) {
    if (result == nullptr) throw PythonError();
    return Ref(result);
  }

  static Ref share(PyObject* object) {
    Py_IncRef(object);
    return Ref(object);
  }

  explicit operator bool() const { return object_ != nullptr; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  explicit Ref(PyObject* object) : object_(object) {}

  PyObject* object_ = nullptr;
};

template <class... Objects>
Ref call(const Ref& callable, Objects*... arguments) {
  return Ref::take(PyObject_CallFunctionObjArgs(callable.get(), arguments..., nullptr));
}

Ref interned(const char* text);
Ref attribute(PyObject* object, const char* name);
Ref attribute(PyObject* object, const Ref& name);
// Null if there is none.
Ref optional_attribute(PyObject* object, const char* name);

bool is_true(const Ref& object);
long long to_integer(PyObject* object);
void* to_pointer(PyObject* address);
std::string to_string(PyObject* text);
Ref to_tuple(std::span<PyObject* const> items);
std::string type_name(PyObject* object);

inline Ref from_count(int64_t count) { return Ref::take(PyLong_FromLongLong(count)); }

template <class Items, class Convert>
Ref to_list(const Items& items, Convert convert) {
  Ref list = Ref::take(PyList_New(std::ssize(items)));
  Py_ssize_t index = 0;
  for (const auto& item : items) PyList_SetItem(list.get(), index++, convert(item).release());
  return list;
}

template <class Convert>
auto from_items(PyObject* iterable, Convert convert) {
  const Ref items = Ref::take(PySequence_Tuple(iterable));
  std::vector<decltype(convert(iterable))> converted;
  converted.reserve(static_cast<size_t>(PyTuple_Size(items.get())));
  for (Py_ssize_t index = 0; index < PyTuple_Size(items.get()); ++index)
    converted.push_back(convert(PyTuple_GetItem(items.get(), index)));
  return converted;
}

// Clears the pending Python exception and returns it.
Ref take_exception();

// Clears the pending Python exception and returns the first line of its message. An interrupt or a lack of memory says
// nothing of the cause, so it stays pending and this throws.
std::string take_error_message();

[[noreturn]] void raise(PyObject* type, const std::string& message);

// Call it while a C++ exception is being handled: sets the Python exception for it, with `prefix` before its message.
void set_python_error(const std::string& prefix) noexcept;

// Holds the GIL for a scope, whether or not the thread has it already.
class HeldGil {
 public:
  HeldGil() = default;
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

// Lets other Python threads run for a scope.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { reacquire(); }

  // Runs `body`, which must not throw, with the GIL held again.
  template <class Body>
  void with_gil(Body body) {
    reacquire();
    body();
    thread_ = PyEval_SaveThread();
  }

 private:
  void reacquire() const;

  PyThreadState* thread_;
};

// An object that owns `value` and deletes it when collected.
template <class Value>
Ref make_capsule(std::unique_ptr<Value> value) {
  const auto destroy = [](PyObject* capsule) {
    delete static_cast<Value*>(PyCapsule_GetPointer(capsule, Value::kCapsuleName));
  };
  Ref capsule = Ref::take(PyCapsule_New(value.get(), Value::kCapsuleName, destroy));
  std::ignore = value.release();
  return capsule;
}

template <class Value>
Value& open_capsule(PyObject* capsule) {
  void* value = PyCapsule_GetPointer(capsule, Value::kCapsuleName);
  if (value == nullptr) throw PythonError();
  return *static_cast<Value*>(value);
}

}  // namespace opsmith::bridge
