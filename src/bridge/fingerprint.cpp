#include "bridge/fingerprint.hpp"

#include <bit>
#include <memory_resource>

#include "bridge/scratch.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::bridge {
namespace {

// Each step is a bijection of the state, so a change of one word always changes the result.
class WordHash {
 public:
  void add(uint64_t word) { state_ = std::rotl((state_ ^ word) * 0x9E3779B97F4A7C15, 29); }
  void add(const void* address) { add(uint64_t{reinterpret_cast<uintptr_t>(address)}); }
  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 1;
};

void add_tensor(WordHash& hash, PyObject* object, const TorchTensors& tensors) {
  Scratch scratch(*std::pmr::new_delete_resource());
  try {
    const OpsmithTensor tensor = tensors.describe(object, scratch);
    hash.add(static_cast<const char*>(tensor.data) + tensor.byte_offset);
    hash.add(std::bit_cast<uint32_t>(tensor.type));
    hash.add(std::bit_cast<uint64_t>(tensor.device));
    for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
      hash.add(static_cast<uint64_t>(tensor.shape[axis]));
      if (tensor.strides != nullptr) hash.add(static_cast<uint64_t>(tensor.strides[axis]));
    }
  } catch (const runtime::CallError&) {
    hash.add(nullptr);  // no op can read it
  } catch (const PythonError&) {
    take_error_message();
    hash.add(nullptr);
  }
}

}  // namespace

uint64_t fingerprint(PyObject* tuple, const TorchTensors& tensors) {
  WordHash hash;
  const Py_ssize_t count = PyTuple_Size(tuple);
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyObject* object = PyTuple_GetItem(tuple, index);
    hash.add(Py_TYPE(object));
    if (PyDict_Check(object)) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value) != 0;) {
        hash.add(key);
        hash.add(value);
      }
    } else if (PyList_Check(object)) {
      for (Py_ssize_t item = 0; item < PyList_Size(object); ++item) hash.add(PyList_GetItem(object, item));
    } else if (tensors.is_plain(object)) {
      add_tensor(hash, object, tensors);
    } else {
      hash.add(Ref::take(PyObject_GenericGetDict(object, nullptr)).get());
    }
  }
  return hash.value();
}

}  // namespace opsmith::bridge
