#include "runtime/device.hpp"

#include "base/text.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::runtime {
namespace {

constexpr std::string_view kCudaPrefix = "cuda:";

}  // namespace

std::string device_name(OpsmithDevice device) {
  return device.type == OPSMITH_DEVICE_CPU ? "cpu" : std::string(kCudaPrefix) + std::to_string(device.index);
}

OpsmithDevice parse_device(std::string_view name) {
  if (name == "cpu" || name == "cpu:0") return kCpu;
  if (name == "cuda") return {OPSMITH_DEVICE_CUDA, 0};
  if (name.starts_with(kCudaPrefix)) {
    if (const auto index = parse_count(name.substr(kCudaPrefix.size()))) return {OPSMITH_DEVICE_CUDA, *index};
  }
  refuse("the device is '" + std::string(name) + "', but must be cpu, cuda or cuda:N");
}

}  // namespace opsmith::runtime
