// A short cut to torch's tensors, through functions that its library exports. Through Python, a tensor costs some
// hundreds of nanoseconds, which for an optimizer's list of thousands is more than the step itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "bridge/python.hpp"
#include "bridge/scratch.hpp"
#include "opsmith/abi.h"

namespace opsmith::bridge {

class TorchShim {
 public:
  // Nothing if this torch lacks one of the functions, or keeps its tensors in a way that is not understood.
  static std::optional<TorchShim> find(PyObject* torch);

  // For a dense, unnegated tensor of a common type on the CPU or a GPU. Any other gives false, and goes the usual way.
  bool describe(PyObject* tensor, OpsmithTensor& described, Scratch& scratch) const;

  void mark_written(std::span<PyObject* const> tensors) const;

  // A tensor is a chain of small objects, and thousands of them do not fit in the cache. Asking for each link of a few
  // dozen tensors together overlaps the waits.
  static constexpr size_t kWarmedTogether = 32;
  void warm(std::span<PyObject* const> tensors) const;

 private:
  // The address of an at::Tensor, which is also how a reference to one is passed.
  using Native = const void*;
  template <class Value>
  using Getter = int32_t (*)(Native, Value*);

  TorchShim() = default;
  bool find_functions();
  bool find_offsets(PyObject* torch);
  Native native(PyObject* tensor) const { return reinterpret_cast<const char*>(tensor) + offset_; }

  size_t offset_ = 0;
  size_t storage_word_ = 0;  // in a TensorImpl; only a hint
  int32_t strided_ = 0;
  int32_t cpu_ = 0;
  int32_t cuda_ = 0;
  std::vector<std::pair<int32_t, OpsmithType>> types_;
  Getter<void*> data_ = nullptr;
  Getter<int64_t> ndim_ = nullptr;
  Getter<const int64_t*> shape_ = nullptr;
  Getter<const int64_t*> strides_ = nullptr;
  Getter<int32_t> type_ = nullptr;
  Getter<int32_t> layout_ = nullptr;
  Getter<int32_t> device_type_ = nullptr;
  Getter<int32_t> device_index_ = nullptr;
  bool (*is_negated_)(Native) = nullptr;
  bool (*is_inference_)(Native) = nullptr;
  void (*raise_version_)(Native) = nullptr;
};

}  // namespace opsmith::bridge
