// opsmith._bridge. _bridge.pyi describes its functions.
#include <array>
#include <memory>

#include "base/text.hpp"
#include "bridge/checkpoint_object.hpp"
#include "bridge/engine_object.hpp"
#include "bridge/families.hpp"
#include "bridge/fingerprint.hpp"
#include "bridge/generate.hpp"
#include "bridge/loaded_op.hpp"
#include "bridge/module_state.hpp"
#include "bridge/op_function.hpp"
#include "bridge/python.hpp"
#include "bridge/quantizing.hpp"
#include "os/virtual_memory.hpp"
#include "runtime/device.hpp"

namespace opsmith::bridge {
namespace {

// Shared with every function, since those may outlive the module.
using SharedState = std::shared_ptr<ModuleState>;

// Null until the module has been executed.
SharedState*& state_of(PyObject* module) { return *static_cast<SharedState**>(PyModule_GetState(module)); }

Ref open_op(PyObject* /*module*/, PyObject* arguments) {
  const char* name_or_folder = nullptr;
  PyObject* progress = nullptr;
  if (PyArg_ParseTuple(arguments, "yO", &name_or_folder, &progress) == 0) throw PythonError();
  return make_capsule(std::make_unique<LoadedOp>(name_or_folder, Ref::share(progress)));
}

Ref folder(PyObject* /*module*/, PyObject* arguments) {
  PyObject* op = nullptr;
  if (PyArg_ParseTuple(arguments, "O", &op) == 0) throw PythonError();
  return Ref::take(PyUnicode_DecodeFSDefault(to_utf8(open_capsule<LoadedOp>(op).folder()).c_str()));
}

Ref prepare(PyObject* /*module*/, PyObject* arguments) {
  PyObject* op = nullptr;
  const char* device = nullptr;
  if (PyArg_ParseTuple(arguments, "Os", &op, &device) == 0) throw PythonError();
  open_capsule<LoadedOp>(op).library_for(runtime::parse_device(device));
  return Ref::share(Py_None);
}

Ref function(PyObject* module, PyObject* arguments) {
  PyObject* op = nullptr;
  const char* name = nullptr;
  if (PyArg_ParseTuple(arguments, "Os", &op, &name) == 0) throw PythonError();
  return make_op_function(*state_of(module), op, name);
}

// As a signature spells it. Null for no value.
const char* name_of_kind(int32_t kind) {
  switch (kind) {
    case OPSMITH_BOOL: return "bool";
    case OPSMITH_INT: return "int";
    case OPSMITH_FLOAT: return "float";
    case OPSMITH_STRING: return "str";
    case OPSMITH_TENSOR: return "Tensor";
    case OPSMITH_HANDLE: return "Handle";
    default: return nullptr;
  }
}

Ref signature(PyObject* /*module*/, PyObject* arguments) {
  PyObject* capsule = nullptr;
  const char* name = nullptr;
  const char* device = nullptr;
  if (PyArg_ParseTuple(arguments, "Oss", &capsule, &name, &device) == 0) throw PythonError();
  auto& op = open_capsule<LoadedOp>(capsule);
  const runtime::Signature& found = op.function_in(op.library_for(runtime::parse_device(device)), name).signature;

  const auto flag = [](bool value) { return value ? Py_True : Py_False; };
  const Ref parameters = Ref::take(PyTuple_New(std::ssize(found.parameters)));
  Py_ssize_t index = 0;
  for (const runtime::Parameter& parameter : found.parameters) {
    Ref row = Ref::take(Py_BuildValue("ssOOO", parameter.name.c_str(), name_of_kind(parameter.kind),
                                      flag(parameter.written), flag(parameter.optional), flag(parameter.list)));
    PyTuple_SetItem(parameters.get(), index++, row.release());
  }
  return Ref::take(Py_BuildValue("Oz", parameters.get(), name_of_kind(found.result)));
}

Ref fingerprint_of(PyObject* module, PyObject* arguments) {
  PyObject* objects = nullptr;
  if (PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &objects) == 0) throw PythonError();
  const Torch* torch = (*state_of(module))->torch();
  if (torch == nullptr) raise(PyExc_RuntimeError, "a fingerprint needs torch to be imported");
  return Ref::take(PyLong_FromUnsignedLongLong(fingerprint(objects, torch->tensors())));
}

Ref release_memory(PyObject* /*module*/, PyObject* /*arguments*/) {
  release_free_memory();
  return Ref::share(Py_None);
}

template <Ref (*Body)(PyObject*, PyObject*)>
PyObject* guarded(PyObject* module, PyObject* arguments) {
  try {
    return Body(module, arguments).release();
  } catch (const std::exception&) {
    set_python_error({});
    return nullptr;
  }
}

template <Ref (*Body)(ModuleState&, PyObject*)>
Ref with_state(PyObject* module, PyObject* arguments) {
  return Body(**state_of(module), arguments);
}

int execute(PyObject* module) {
  try {
    const auto state = std::make_shared<ModuleState>();
    state_of(module) = new SharedState(state);
    if (PyModule_AddObjectRef(module, "Handle", state->handle_type()) != 0) return -1;
    return PyModule_AddStringConstant(module, "VERSION", OPSMITH_VERSION);
  } catch (const std::exception&) {
    set_python_error({});
    return -1;
  }
}

void free_module(void* module) { delete state_of(static_cast<PyObject*>(module)); }

}  // namespace
}  // namespace opsmith::bridge

// CPython fixes this name, and needs the tables to be static and writable.
PyMODINIT_FUNC PyInit__bridge() {  // NOLINT(readability-identifier-naming,bugprone-reserved-identifier)
  using namespace opsmith::bridge;
  static auto methods = std::to_array<PyMethodDef>({
      {"open_op", guarded<open_op>, METH_VARARGS, nullptr},
      {"folder", guarded<folder>, METH_VARARGS, nullptr},
      {"prepare", guarded<prepare>, METH_VARARGS, nullptr},
      {"function", guarded<function>, METH_VARARGS, nullptr},
      {"signature", guarded<signature>, METH_VARARGS, nullptr},
      {"fingerprint", guarded<fingerprint_of>, METH_VARARGS, nullptr},
      {"families", guarded<families_as_json>, METH_NOARGS, nullptr},
      {"gpu_capabilities", guarded<gpu_capabilities>, METH_NOARGS, nullptr},
      {"check_sampling_params", guarded<check_sampling_params>, METH_O, nullptr},
      {"open_checkpoint", guarded<open_checkpoint>, METH_O, nullptr},
      {"describe_checkpoint", guarded<describe_checkpoint>, METH_O, nullptr},
      {"read_floats", guarded<read_floats>, METH_VARARGS, nullptr},
      {"read_codes", guarded<with_state<read_codes>>, METH_VARARGS, nullptr},
      {"release_free_memory", guarded<release_memory>, METH_NOARGS, nullptr},
      {"generation_memory", guarded<generation_memory>, METH_VARARGS, nullptr},
      {"start_generation", guarded<with_state<start_generation>>, METH_VARARGS, nullptr},
      {"advance_generation", guarded<with_state<advance_generation>>, METH_VARARGS, nullptr},
      {"pick_tokens", guarded<with_state<pick_tokens>>, METH_O, nullptr},
      {"collect_tokens", guarded<collect_tokens>, METH_O, nullptr},
      {"stop_rows", guarded<stop_rows>, METH_VARARGS, nullptr},
      {"best_beams", guarded<best_beams>, METH_O, nullptr},
      {"generation_pages", guarded<generation_pages>, METH_O, nullptr},
      {"end_generation", guarded<end_generation>, METH_O, nullptr},
      {"open_engine", guarded<with_state<open_engine>>, METH_VARARGS, nullptr},
      {"quantize_checkpoint", guarded<with_state<quantize_checkpoint>>, METH_VARARGS, nullptr},
      {"write_samples", guarded<with_state<write_samples>>, METH_VARARGS, nullptr},
      {"write_quantized", guarded<write_quantized>, METH_VARARGS, nullptr},
      {"describe_engine", guarded<describe_engine>, METH_O, nullptr},
      {"engine_stats", guarded<engine_stats>, METH_O, nullptr},
      {"submit_requests", guarded<submit_requests>, METH_VARARGS, nullptr},
      {"next_outputs", guarded<with_state<next_outputs>>, METH_O, nullptr},
      {"abort_sample", guarded<abort_sample>, METH_VARARGS, nullptr},
      {"abort_submission", guarded<abort_submission>, METH_O, nullptr},
      {},
  });
  static auto slots = std::to_array<PyModuleDef_Slot>({{Py_mod_exec, reinterpret_cast<void*>(execute)}, {}});
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "opsmith._bridge", nullptr, sizeof(SharedState*), methods.data(),
      slots.data(),          nullptr,           nullptr, free_module};
  return PyModuleDef_Init(&definition);
}
