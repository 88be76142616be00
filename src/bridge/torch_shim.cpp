#include "bridge/torch_shim.hpp"

#include <algorithm>

#include "bridge/torch_library.hpp"

namespace opsmith::bridge {
namespace {

constexpr std::pair<const char*, OpsmithType> kCommonTypes[] = {
    {"aoti_torch_dtype_float32", {OPSMITH_TYPE_FLOAT, 32, 1}},
    {"aoti_torch_dtype_bfloat16", {OPSMITH_TYPE_BFLOAT, 16, 1}},
    {"aoti_torch_dtype_float16", {OPSMITH_TYPE_FLOAT, 16, 1}}};

bool find_constant(const char* name, int32_t& value) {
  int32_t (*getter)() = nullptr;
  if (!find_in_torch(name, getter)) return false;
  value = getter();
  return true;
}

constexpr size_t kWordsInLine = 8;
constexpr size_t kWordsInTensor = 25;

const void* word_at(const void* object, size_t index) { return static_cast<const void* const*>(object)[index]; }

void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

}  // namespace

std::optional<TorchShim> TorchShim::find(PyObject* torch) {
  TorchShim shim;
  return shim.find_functions() && shim.find_offsets(torch) ? std::optional(shim) : std::nullopt;
}

bool TorchShim::describe(PyObject* tensor, OpsmithTensor& described, Scratch& scratch) const {
  const Native self = native(tensor);
  int32_t layout = 0;
  int32_t device = 0;
  int32_t type = 0;
  if (layout_(self, &layout) != 0 || device_type_(self, &device) != 0 || type_(self, &type) != 0) return false;
  const auto known = std::find_if(types_.begin(), types_.end(), [&](const auto& pair) { return pair.first == type; });
  if (layout != strided_ || (device != cpu_ && device != cuda_) || known == types_.end() || is_negated_(self))
    return false;

  int64_t ndim = 0;
  described = {};
  described.type = known->second;
  described.device.type = device == cpu_ ? OPSMITH_DEVICE_CPU : OPSMITH_DEVICE_CUDA;
  if (device == cuda_ && device_index_(self, &described.device.index) != 0) return false;
  if (ndim_(self, &ndim) != 0 || shape_(self, &described.shape) != 0) return false;
  described.ndim = static_cast<int32_t>(ndim);
  if (strides_(self, &described.strides) != 0 || data_(self, &described.data) != 0) return false;
  // By the time that the op reads them, torch's own will have left the cache.
  int64_t* copy = scratch.allocate<int64_t>(2 * static_cast<size_t>(ndim)).data();
  for (int64_t axis = 0; axis < ndim; ++axis) {
    copy[axis] = described.shape[axis];
    copy[ndim + axis] = described.strides[axis];
  }
  described.shape = copy;
  described.strides = copy + ndim;
  return true;
}

void TorchShim::mark_written(std::span<PyObject* const> tensors) const {
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (index % kWarmedTogether == 0) warm(tensors.subspan(index, std::min(kWarmedTogether, tensors.size() - index)));
    // Such a tensor has no version, and asking to raise it throws.
    if (!is_inference_(native(tensors[index]))) raise_version_(native(tensors[index]));
  }
}

void TorchShim::warm(std::span<PyObject* const> tensors) const {
  constexpr size_t kVersionAfterStorage = 3;
  for (PyObject* tensor : tensors) {
    const auto* words = static_cast<const void* const*>(word_at(native(tensor), 0));
    for (size_t word = 0; word < kWordsInTensor; word += kWordsInLine) prefetch(static_cast<const void*>(words + word));
  }
  for (PyObject* tensor : tensors) {
    prefetch(word_at(word_at(native(tensor), 0), storage_word_));
    prefetch(word_at(word_at(native(tensor), 0), storage_word_ + kVersionAfterStorage));
  }
}

// The first are of torch's stable C interface. The last three are named with their parameters' types, so one that
// changes is not found.
bool TorchShim::find_functions() {
  for (const auto& [name, type] : kCommonTypes) {
    if (!find_constant(name, types_.emplace_back(0, type).first)) return false;
  }
  return find_constant("aoti_torch_layout_strided", strided_) && find_constant("aoti_torch_device_type_cpu", cpu_) &&
         find_constant("aoti_torch_device_type_cuda", cuda_) && find_in_torch("aoti_torch_get_data_ptr", data_) &&
         find_in_torch("aoti_torch_get_dim", ndim_) && find_in_torch("aoti_torch_get_sizes", shape_) &&
         find_in_torch("aoti_torch_get_strides", strides_) && find_in_torch("aoti_torch_get_dtype", type_) &&
         find_in_torch("aoti_torch_get_layout", layout_) && find_in_torch("aoti_torch_get_device_type", device_type_) &&
         find_in_torch("aoti_torch_get_device_index", device_index_) &&
         find_in_torch("_ZN2at6native6is_negERKNS_6TensorE", is_negated_) &&
         find_in_torch("_ZN2at6native12is_inferenceERKNS_6TensorE", is_inference_) &&
         find_in_torch("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", raise_version_);
}

// An at::Tensor is one pointer, which Python shows as `_cdata`. Where it lies in the Python object depends on torch's
// version, so it is looked for in a sample.
bool TorchShim::find_offsets(PyObject* torch) try {
  const Ref type = attribute(torch, "Tensor");
  const Ref sample = call(type);
  const void* wanted = to_pointer(attribute(sample.get(), "_cdata").get());
  const auto size = static_cast<size_t>(to_integer(attribute(type.get(), "__basicsize__").get()));
  const void* storage = to_pointer(attribute(call(attribute(sample.get(), "untyped_storage")).get(), "_cdata").get());
  for (size_t word = 0; word < kWordsInLine; ++word) {
    if (word_at(wanted, word) == storage) storage_word_ = word;
  }
  for (offset_ = sizeof(PyObject); offset_ + sizeof wanted <= size; offset_ += sizeof wanted) {
    if (word_at(native(sample.get()), 0) == wanted) return true;
  }
  return false;
} catch (const PythonError&) {
  take_error_message();
  return false;
}

}  // namespace opsmith::bridge
