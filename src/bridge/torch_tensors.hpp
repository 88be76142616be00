// torch tensors, read through DLPack's C exchange API (torch 2.10 on) or their attributes. Never through __dlpack__,
// which refuses Parameters, and fp8 on old torch.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "bridge/dlpack.hpp"
#include "bridge/python.hpp"
#include "bridge/scratch.hpp"
#include "bridge/tensor_view.hpp"

namespace opsmith::bridge {

class TorchTensors {
 public:
  explicit TorchTensors(PyObject* torch);

  // Exactly a Tensor or a Parameter.
  bool is_plain(PyObject* object) const;
  bool is_tensor(PyObject* object) const;

  // Throws CallError with words that follow the argument's name.
  TensorView view(PyObject* tensor, Scratch& scratch) const;

  // Where a tensor lies, without `view`'s checks, which cost more than this. Throws PythonError or CallError.
  OpsmithTensor describe(PyObject* tensor, Scratch& scratch) const;

  // Raises their versions, so that autograd notices when it has saved one of them.
  void mark_written(std::span<PyObject* const> tensors) const;

  // Holds the memory even after `tensor.data` is replaced, as Module.to does.
  Ref storage_of(PyObject* tensor) const;

 private:
  OpsmithTensor describe_by_attributes(PyObject* tensor, Scratch& scratch) const;
  OpsmithDevice device_of(PyObject* tensor) const;
  OpsmithType type_of(PyObject* tensor) const;
  void require_memory(PyObject* tensor, const OpsmithTensor& described) const;
  Ref method(const char* name) const;

  Ref tensor_type_;
  Ref parameter_type_;
  Ref increment_version_;
  bool increments_many_;
  const dlpack::ExchangeApi* exchange_;
  std::vector<std::pair<Ref, OpsmithType>> types_;

  Ref plain_dispatch_ = method("__torch_dispatch__");
  Ref data_ptr_ = method("data_ptr");
  Ref get_device_ = method("get_device");
  Ref is_conj_ = method("is_conj");
  Ref is_inference_ = method("is_inference");
  Ref is_neg_ = method("is_neg");
  Ref resolve_conj_ = method("resolve_conj");
  Ref resolve_neg_ = method("resolve_neg");
  Ref storage_offset_ = method("storage_offset");
  Ref stride_ = method("stride");
  Ref untyped_storage_ = method("untyped_storage");

  Ref dtype_name_ = interned("dtype");
  Ref is_cpu_name_ = interned("is_cpu");
  Ref is_cuda_name_ = interned("is_cuda");
  Ref shape_name_ = interned("shape");
};

}  // namespace opsmith::bridge
