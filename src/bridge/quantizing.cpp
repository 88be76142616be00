#include "bridge/quantizing.hpp"

#include <cstring>
#include <memory>

#include "base/text.hpp"
#include "bridge/generation_plan.hpp"
#include "bridge/requests.hpp"
#include "bridge/torch_allocator.hpp"
#include "engine/compressed_tensors.hpp"
#include "engine/samples.hpp"
#include "runtime/isa.hpp"

namespace opsmith::bridge {
namespace {

// `make` returns a contiguous tensor on the CPU.
engine::ReadBytes reader_of(PyObject* make) {
  return [make](std::byte* to, size_t bytes) {
    const Ref tensor = call(Ref::share(make));
    if (to_count(attribute(tensor.get(), "nbytes").get(), "nbytes") != static_cast<int64_t>(bytes)) {
      raise(PyExc_RuntimeError, "the model was changed while it was saved");
    }
    std::memcpy(to, to_address(tensor.get()), bytes);
  };
}

engine::PlainTensor to_plain_tensor(PyObject* fields) {
  const char* name = nullptr;
  const char* dtype = nullptr;
  PyObject* shape = nullptr;
  unsigned long long bytes = 0;
  PyObject* make = nullptr;
  if (PyArg_ParseTuple(fields, "ssOKO", &name, &dtype, &shape, &bytes, &make) == 0) throw PythonError();
  const auto to_size = [](PyObject* size) { return to_count(size, "a size"); };
  return {name, dtype, from_items(shape, to_size), bytes, reader_of(make)};
}

engine::CodedMatrix to_coded_matrix(PyObject* fields) {
  const char* module = nullptr;
  const char* format = nullptr;
  long long rows = 0;
  long long columns = 0;
  long long group_size = 0;
  int is_transposed = 0;
  PyObject* codes = nullptr;
  PyObject* scales = nullptr;
  if (PyArg_ParseTuple(fields, "ssLLLpOO", &module, &format, &rows, &columns, &group_size, &is_transposed, &codes,
                       &scales) == 0) {
    throw PythonError();
  }
  return {module, format, rows, columns, group_size, is_transposed != 0, reader_of(codes), reader_of(scales)};
}

}  // namespace

void report_stage(PyObject* on_stage, const char* stage, int64_t done, int64_t total) {
  if (PyErr_CheckSignals() != 0) throw PythonError();
  call(Ref::share(on_stage), interned(stage).get(), from_count(done).get(), from_count(total).get());
}

Ref write_samples(ModuleState& state, PyObject* arguments) {
  PyObject* language_model = nullptr;
  PyObject* frequencies = nullptr;
  double amplitude = 1;
  long long max_length = 0;
  PyObject* bos_token = nullptr;
  PyObject* allocate = nullptr;
  PyObject* on_stage = nullptr;
  if (PyArg_ParseTuple(arguments, "OOdLOOO", &language_model, &frequencies, &amplitude, &max_length, &bos_token,
                       &allocate, &on_stage) == 0) {
    throw PythonError();
  }
  engine::Model model = to_model(state, language_model);
  model.max_length = max_length;
  const auto to_frequency = [](PyObject* each) { return static_cast<float>(to_real(each, "a frequency")); };
  if (frequencies != Py_None) model.rope.emplace(from_items(frequencies, to_frequency), amplitude);
  model.bos_token = to_optional_count(bos_token, "bos_token_id");

  const Torch* torch = state.torch();
  if (torch == nullptr) raise(PyExc_RuntimeError, "write_samples needs torch to be imported");
  const OpsmithDevice device = model.op->device();
  const runtime::Resources resources{
      .stream = device.type == OPSMITH_DEVICE_CUDA ? torch->current_stream(device.index) : nullptr,
      .isa = runtime::allowed_isa(),
      .threads = state.threads()};
  const auto allocator = std::make_shared<TorchAllocator>(Ref::share(allocate));
  engine::Samples samples;
  allocator->run([&] {
    samples = engine::write_samples(model, allocator, resources, [&](const char* stage, int64_t done, int64_t total) {
      const HeldGil held;
      report_stage(on_stage, stage, done, total);
    });
  });
  return to_list(samples, [](const std::vector<int32_t>& sample) { return to_list(sample, from_count); });
}

Ref write_quantized(PyObject* /*module*/, PyObject* arguments) {
  PyObject* dtype = nullptr;
  PyObject* tensors = nullptr;
  PyObject* matrices = nullptr;
  PyObject* plain_modules = nullptr;
  const char* file = nullptr;
  PyObject* on_stage = nullptr;
  if (PyArg_ParseTuple(arguments, "OO!O!OyO", &dtype, &PyTuple_Type, &tensors, &PyTuple_Type, &matrices, &plain_modules,
                       &file, &on_stage) == 0) {
    throw PythonError();
  }
  const engine::QuantizedModel model{to_float_type(dtype), from_items(tensors, to_plain_tensor),
                                     from_items(matrices, to_coded_matrix), from_items(plain_modules, to_string)};
  const std::string config = engine::quantization_config(model);
  engine::write_compressed_tensors(model, path_from_utf8(file), [&](const char* stage, int64_t done, int64_t total) {
    report_stage(on_stage, stage, done, total);
  });
  return Ref::take(PyUnicode_FromString(config.c_str()));
}

}  // namespace opsmith::bridge
