// Python arguments, read by their own types. That has to come before any signature, because their device chooses the
// library that holds the signatures.
#pragma once

#include <span>

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"
#include "bridge/scratch.hpp"
#include "bridge/stream.hpp"
#include "bridge/tensor_view.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::bridge {

// The kind of a value that no op takes.
inline constexpr int32_t kUnsupportedKind = -1;

struct Argument {
  PyObject* object = nullptr;
  OpsmithValue value{};  // for a tensor, a handle or a list, only its kind
  TensorView view{};
  const runtime::OwnedHandle* handle = nullptr;
  PyObject* written_by_handle = nullptr;  // a tuple of torch tensors, or null
  Argument* first_item = nullptr;
  size_t item_count = 0;

  std::span<Argument> items() const { return {first_item, item_count}; }
};

// As METH_FASTCALL | METH_KEYWORDS passes them.
struct PythonCall {
  PyObject* const* objects;
  size_t positional_count;
  PyObject* keywords;  // a tuple with the names of the remaining objects, or null
};

struct Arguments {
  std::span<const Argument> given;
  OpsmithDevice device;  // of the tensors and handles, or the CPU if there are none
  ArrayOwners owners;
};

// Throws CallError for a value that cannot be passed, and for more than one device.
Arguments read_arguments(const PythonCall& call, ModuleState& state, Scratch& scratch);

// The number in a NumPy array without axes, which is what torch.compile makes of a NumPy scalar. Any other argument's
// own value.
OpsmithValue as_scalar(const Argument& argument);

// A tuple of all that the arguments' memory depends on.
Ref gather_owners(const Arguments& arguments, ModuleState& state, Scratch& scratch);

}  // namespace opsmith::bridge
