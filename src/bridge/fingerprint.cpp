#include "bridge/fingerprint.hpp"

#include <bit>
#include <cstring>
#include <memory_resource>
#include <string_view>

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

// Up to Python 3.12, each change of a dict gives it a new version (PEP 509). The limited API has no way to read it.
bool dicts_have_versions() {
  static const bool have = [] {
    const std::string_view release = Py_GetVersion();
    return release.starts_with("3.10.") || release.starts_with("3.11.") || release.starts_with("3.12.");
  }();
  return have;
}

// In those releases a dict starts with its header, its size and its version.
uint64_t version_of(const PyObject* dict) {
  uint64_t version = 0;
  std::memcpy(&version, reinterpret_cast<const char*>(dict) + sizeof(PyObject) + sizeof(Py_ssize_t), sizeof(version));
  return version;
}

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

uint64_t fingerprint(PyObject* tuple, const TorchTensors& tensors, bool by_versions) {
  WordHash hash;
  by_versions = by_versions && dicts_have_versions();
  const Py_ssize_t count = PyTuple_Size(tuple);
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyObject* object = PyTuple_GetItem(tuple, index);
    hash.add(Py_TYPE(object));
    const bool is_dict = PyDict_Check(object);
    if (is_dict && by_versions) {
      hash.add(version_of(object));
    } else if (is_dict) {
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
