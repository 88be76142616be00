#include "bridge/checkpoint_object.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "engine/loader.hpp"
#include "engine/repack.hpp"
#include "model/checkpoint.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::bridge {
namespace {

struct CheckpointObject {
  static constexpr const char* kCapsuleName = "opsmith.checkpoint";

  model::Checkpoint checkpoint;
};

// Host memory of the caller's.
struct Memory {
  unsigned long long address = 0;
  long long bytes = 0;

  std::byte* holding(int64_t wanted) const {
    if (bytes != wanted) runtime::refuse("the memory must have " + std::to_string(wanted) + " bytes");
    return reinterpret_cast<std::byte*>(static_cast<uintptr_t>(address));  // NOLINT(performance-no-int-to-ptr)
  }
};

void require_unchanged(const model::StoredTensor& tensor) {
  if (!tensor.file->has_changed()) return;
  runtime::refuse(printable(to_utf8(tensor.file->path())) + " was changed while it was loaded");
}

nlohmann::json described(const model::StoredTensor& tensor) {
  return {{"name", tensor.name}, {"dtype", name_of(*tensor.float_type())}, {"shape", tensor.shape}};
}

nlohmann::json described(const model::PackedMatrix& matrix) {
  return {{"name", matrix.codes->name},
          {"format", matrix.format()},
          {"shape", {matrix.rows, matrix.columns}},
          {"row_bytes", matrix.row_bytes()},
          {"groups", matrix.groups()},
          {"group_size", matrix.group_size()},
          {"is_reordered", !matrix.input_order.empty()}};
}

}  // namespace

Ref open_checkpoint(PyObject* /*module*/, PyObject* folder) {
  const char* path = PyBytes_AsString(folder);
  if (path == nullptr) throw PythonError();
  return make_capsule([&] {
    const ReleasedGil released;
    return std::make_unique<CheckpointObject>(CheckpointObject{engine::checkpoint_in(path_from_utf8(path))});
  }());
}

Ref describe_checkpoint(PyObject* /*module*/, PyObject* checkpoint) {
  const model::Checkpoint& opened = open_capsule<CheckpointObject>(checkpoint).checkpoint;
  nlohmann::json parameters;
  for (const auto& [name, part] : opened.modules) {
    parameters[name + ".weight"] = part.packed ? described(*part.packed) : described(*part.weight);
    if (part.bias != nullptr) parameters[name + ".bias"] = described(*part.bias);
  }
  const nlohmann::json facts = {{"dtype", name_of(opened.dtype())},
                                {"is_tied", opened.head.weight == opened.token_table.weight},
                                {"parameters", parameters}};
  return Ref::take(PyUnicode_FromString(facts.dump().c_str()));
}

Ref read_floats(PyObject* /*module*/, PyObject* arguments) {
  PyObject* checkpoint = nullptr;
  const char* name = nullptr;
  Memory to;
  if (PyArg_ParseTuple(arguments, "Os(KL)", &checkpoint, &name, &to.address, &to.bytes) == 0) throw PythonError();
  const model::StoredTensor& tensor = open_capsule<CheckpointObject>(checkpoint).checkpoint.tensors->at(name);
  {
    const ReleasedGil released;
    tensor.file->read(tensor.offset, tensor.bytes, to.holding(static_cast<int64_t>(tensor.bytes)));
    require_unchanged(tensor);
  }
  return Ref::share(Py_None);
}

Ref read_codes(ModuleState& state, PyObject* arguments) {
  PyObject* checkpoint = nullptr;
  const char* module = nullptr;
  Memory codes;
  Memory scales;
  Memory order;
  if (PyArg_ParseTuple(arguments, "Os(KL)(KL)(KL)", &checkpoint, &module, &codes.address, &codes.bytes, &scales.address,
                       &scales.bytes, &order.address, &order.bytes) == 0) {
    throw PythonError();
  }
  const model::Part& part = open_capsule<CheckpointObject>(checkpoint).checkpoint.modules.at(module);
  if (!part.packed) runtime::refuse(std::string(module) + " is not quantized");
  const model::PackedMatrix& matrix = *part.packed;
  const runtime::Threads threads = state.threads();
  {
    const ReleasedGil released;
    engine::repack(matrix, {}, threads, codes.holding(matrix.rows * matrix.row_bytes()),
                   scales.holding(matrix.rows * matrix.groups() * int64_t{sizeof(float)}));
    const auto indices = std::as_bytes(std::span(matrix.input_order));
    std::ranges::copy(indices, order.holding(std::ssize(indices)));
    for (const model::StoredTensor* tensor : matrix.tensors) require_unchanged(*tensor);
  }
  return Ref::share(Py_None);
}

}  // namespace opsmith::bridge
