#include "bridge/op_function.hpp"

#include <utility>
#include <variant>
#include <vector>

#include "bridge/argument.hpp"
#include "bridge/binding.hpp"
#include "bridge/handle_object.hpp"
#include "bridge/loaded_op.hpp"
#include "bridge/spare_memory.hpp"
#include "bridge/stream.hpp"
#include "runtime/device.hpp"

namespace opsmith::bridge {
namespace {

// The `self` of a built-in function, which is the limited API's only way to a call without an argument tuple.
class OpFunction {
 public:
  static constexpr const char* kCapsuleName = "opsmith.function";

  OpFunction(std::shared_ptr<ModuleState> state, PyObject* op, std::string name)
      : state_(std::move(state)), op_owner_(Ref::share(op)), op_(open_capsule<LoadedOp>(op)), name_(std::move(name)) {}

  PyMethodDef* definition() { return &definition_; }

 private:
  struct Target {
    const runtime::OpLibrary* library;
    const runtime::Function* function;
  };

  static PyObject* enter(PyObject* capsule, PyObject* const* objects, Py_ssize_t count, PyObject* keywords) {
    auto* self = static_cast<OpFunction*>(PyCapsule_GetPointer(capsule, kCapsuleName));
    try {
      return self->run({objects, static_cast<size_t>(count), keywords}).release();
    } catch (const std::exception&) {
      set_python_error(self->error_prefix_);
      return nullptr;
    }
  }

  Ref run(const PythonCall& call) {
    Scratch scratch(spare_);
    const Arguments arguments = read_arguments(call, *state_, scratch);
    const auto [library, function] = target_for(arguments.device);
    const Binding binding = bind(*library, *function, call, arguments, scratch);

    const Torch* torch = state_->torch();
    const CallStream stream(arguments.device, arguments.owners, torch);
    const runtime::Resources resources = {
        .stream = stream.get(), .isa = op_.isa(), .threads = state_->threads(), .waits = arguments.owners.unknown};
    // Before the call, since one that fails may have written already.
    if (torch != nullptr && !binding.written_torch_tensors.empty()) {
      torch->tensors().mark_written(binding.written_torch_tensors);
    }

    runtime::Result result = call_without_gil(*library, *function, resources, binding);
    stream.finish();
    if (auto* handle = std::get_if<runtime::OwnedHandle>(&result)) {
      Ref owners = gather_owners(arguments, *state_, scratch);
      return wrap_handle(state_, std::move(*handle), std::move(owners), arguments.owners,
                         binding.written_torch_tensors);
    }
    if (const auto* flag = std::get_if<bool>(&result)) return Ref::share(*flag ? Py_True : Py_False);
    if (const auto* integer = std::get_if<int64_t>(&result)) return Ref::take(PyLong_FromLongLong(*integer));
    if (const auto* real = std::get_if<double>(&result)) return Ref::take(PyFloat_FromDouble(*real));
    return Ref::share(Py_None);
  }

  static runtime::Result call_without_gil(const runtime::OpLibrary& library, const runtime::Function& function,
                                          const runtime::Resources& resources, const Binding& binding) {
    const ReleasedGil released;
    return library.call(function, resources, binding.values);
  }

  Target target_for(OpsmithDevice device) {
    for (const Target& target : targets_) {
      if (runtime::same_device(target.library->device(), device)) return target;
    }
    const runtime::OpLibrary& library = op_.library_for(device);
    targets_.push_back({&library, &op_.function_in(library, name_)});
    return targets_.back();
  }

  std::shared_ptr<ModuleState> state_;
  Ref op_owner_;
  LoadedOp& op_;
  std::string name_;
  std::string error_prefix_ = name_ + ": ";
  std::vector<Target> targets_;
  SpareMemory spare_;
  PyMethodDef definition_ = {name_.c_str(), reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter)),
                             METH_FASTCALL | METH_KEYWORDS, nullptr};
};

}  // namespace

Ref make_op_function(std::shared_ptr<ModuleState> state, PyObject* op, const std::string& name) {
  auto function = std::make_unique<OpFunction>(std::move(state), op, name);
  PyMethodDef* definition = function->definition();
  return Ref::take(PyCFunction_NewEx(definition, make_capsule(std::move(function)).get(), nullptr));
}

}  // namespace opsmith::bridge
