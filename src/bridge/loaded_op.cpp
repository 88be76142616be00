#include "bridge/loaded_op.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "explain/explain.hpp"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"
#include "runtime/isa.hpp"

namespace opsmith::bridge {
namespace {

[[noreturn]] void raise_build_error(const Error& error) {
  const Ref errors = Ref::take(PyImport_ImportModule("opsmith.errors"));
  raise(attribute(errors.get(), "BuildError").get(), explain::with_explanation(error.what()));
}

std::vector<std::filesystem::path> site_folders() {
  const Ref entries =
      Ref::take(PySequence_Tuple(attribute(Ref::take(PyImport_ImportModule("sys")).get(), "path").get()));
  std::vector<std::filesystem::path> folders;
  for (Py_ssize_t index = 0; index < PyTuple_Size(entries.get()); ++index) {
    PyObject* entry = PyTuple_GetItem(entries.get(), index);
    if (!PyUnicode_Check(entry)) continue;
    const Ref bytes = Ref::take(PyUnicode_EncodeFSDefault(entry));
    // The empty entry is the working folder, which is no place to take a compiler from.
    if (auto folder = path_from_utf8(PyBytes_AsString(bytes.get())); folder.is_absolute())
      folders.push_back(std::move(folder));
  }
  return folders;
}

// A Python exception from a signal handler or from `progress` stays pending, and stops the build.
Provided provide_interruptibly(const Folders& folders, const Manifest& op, const Request& request, PyObject* progress) {
  ReleasedGil released;
  bool raised = false;
  const auto report = [&](const std::string& line) {
    released.with_gil([&] {
      if (raised) return;
      PyObject* text = PyUnicode_DecodeUTF8(line.data(), static_cast<Py_ssize_t>(line.size()), "replace");
      if (text != nullptr) Py_DecRef(PyObject_CallFunctionObjArgs(progress, text, nullptr));
      Py_DecRef(text);
      raised = PyErr_Occurred() != nullptr;
    });
  };
  const auto cancelled = [&] {
    released.with_gil([&] { raised = raised || PyErr_CheckSignals() != 0; });
    return raised;
  };
  Provided provided = provide(folders, op, request, {report, cancelled});
  if (raised) throw PythonError();
  return provided;
}

}  // namespace

LoadedOp::LoadedOp(const std::string& name_or_folder, Ref progress)
    : isa_(runtime::allowed_isa()), progress_(std::move(progress)) {
  try {
    folders_ = find_folders();
    folders_.site_folders = site_folders();
    manifest_ = find_op(folders_, name_or_folder);
  } catch (const Error& error) {
    raise_build_error(error);
  }
}

const runtime::OpLibrary& LoadedOp::library_for(OpsmithDevice device) {
  for (const auto& library : libraries_) {
    if (runtime::same_device(library->device(), device)) return *library;
  }
  auto library = runtime::OpLibrary::load(provide_library(device), device);
  return *libraries_.emplace_back(std::move(library));
}

const runtime::Function& LoadedOp::function_in(const runtime::OpLibrary& library,
                                               const std::string& function_name) const {
  if (const runtime::Function* function = library.find(function_name)) return *function;
  std::vector<std::string> names;
  for (const runtime::Function& other : library.functions()) names.push_back(other.name);
  raise(PyExc_AttributeError, name() + " has no function " + function_name + " on " +
                                  runtime::device_name(library.device()) + "; there it has " + join(names, ", "));
}

std::filesystem::path LoadedOp::provide_library(OpsmithDevice device) const {
  const bool on_gpu = device.type == OPSMITH_DEVICE_CUDA;
  Request request;
  request.backend = on_gpu ? Backend::kCuda : Backend::kCpu;
  if (on_gpu) request.device = device.index;
  if (!manifest_.backends.contains(request.backend)) {
    runtime::refuse(name() + " has no " + name_of(request.backend) + " back end; pass it tensors on " +
                    (on_gpu ? "the CPU" : "a CUDA GPU"));
  }
  try {
    return provide_interruptibly(folders_, manifest_, request, progress_.get()).library;
  } catch (const Error& error) {
    // Ctrl-C reaches the compilers too, and they may fail of it before the builder has asked whether to stop.
    if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) throw PythonError();
    raise_build_error(error);
  }
}

}  // namespace opsmith::bridge
