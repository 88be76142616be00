#include "bridge/torch.hpp"

namespace opsmith::bridge {

std::unique_ptr<Torch> Torch::adopt(PyObject* module) {
  try {
    return std::make_unique<Torch>(module);
  } catch (const PythonError&) {
    if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw;
    PyErr_Clear();
    return nullptr;
  }
}

Torch::Torch(PyObject* module)
    : tensors_(module),
      get_num_threads_(attribute(module, "get_num_threads")),
      get_raw_stream_(optional_attribute(attribute(module, "_C").get(), "_cuda_getCurrentRawStream")) {}

void* Torch::current_stream(int device_index) const {
  if (!get_raw_stream_) return nullptr;
  return to_pointer(call(get_raw_stream_, Ref::take(PyLong_FromLong(device_index)).get()).get());
}

runtime::Threads Torch::threads(const runtime::Threads& fallback) {
  // On a new thread, asking is also what makes OpenMP adopt torch.set_num_threads.
  const auto count = static_cast<int32_t>(to_integer(call(get_num_threads_).get()));
  if (count <= 1) return {};
  return pool_.is_reachable() ? pool_.threads(count) : fallback;
}

}  // namespace opsmith::bridge
