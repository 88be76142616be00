#include "runtime/named_call.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "opsmith/host_abi.h"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

namespace opsmith::runtime {
namespace {

class Binder {
 public:
  Binder(const OpLibrary& library, const Function& function) : library_(library), function_(function) {}

  // Valid while the binder lives.
  std::vector<OpsmithValue> bind(std::span<const OpsmithValue> given) {
    const std::vector<Parameter>& parameters = function_.signature.parameters;
    if (given.size() != parameters.size()) wrong_type("got " + std::to_string(given.size()) + " arguments");
    std::vector<OpsmithValue> bound(given.size());
    for (size_t index = 0; index < given.size(); ++index) {
      const Parameter& parameter = parameters[index];
      bound[index] = parameter.list ? list(parameter, given[index]) : single(parameter, given[index], parameter.name);
    }
    return bound;
  }

 private:
  OpsmithValue list(const Parameter& parameter, OpsmithValue value) {
    expect(OPSMITH_LIST, value, parameter.name);
    std::vector<OpsmithValue>& items = lists_.emplace_back(value.as.items, value.as.items + value.count);
    for (size_t index = 0; index < items.size(); ++index) {
      items[index] = single(parameter, items[index], parameter.name + "[" + std::to_string(index) + "]");
    }
    value.as.items = items.data();
    return value;
  }

  OpsmithValue single(const Parameter& parameter, OpsmithValue value, const std::string& name) const {
    if (value.kind == OPSMITH_NONE && parameter.optional) return value;
    if (value.kind == OPSMITH_CONST_TENSOR) {
      if (parameter.written) refuse(name + " is written, but its memory is const");
      value.kind = OPSMITH_TENSOR;
    }
    value = widen(value, parameter.kind);
    expect(parameter.kind, value, name);
    if (value.kind == OPSMITH_HANDLE) return static_cast<const OwnedHandle*>(value.as.handle)->argument_for(library_);
    if (value.kind == OPSMITH_TENSOR && !same_device(value.as.tensor->device, library_.device())) {
      refuse(name + " is on " + device_name(value.as.tensor->device) + ", but the op was opened for " +
             device_name(library_.device()));
    }
    return value;
  }

  void expect(int32_t kind, const OpsmithValue& value, const std::string& name) const {
    if (value.kind == kind) return;
    const int32_t found = value.kind == OPSMITH_CONST_TENSOR ? int32_t{OPSMITH_TENSOR} : value.kind;
    wrong_type(name + " must be " + describe_kind(kind) + ", but is " + describe_kind(found));
  }

  [[noreturn]] void wrong_type(const std::string& problem) const {
    refuse(problem + "; the signature is " + function_.signature_text);
  }

  const OpLibrary& library_;
  const Function& function_;
  std::vector<std::vector<OpsmithValue>> lists_;
};

}  // namespace

const Function& function_named(const OpLibrary& library, std::string_view name) {
  if (const Function* function = library.find(name)) return *function;
  std::vector<std::string> names(library.functions().size());
  std::ranges::transform(library.functions(), names.begin(), &Function::name);
  refuse("there is no such function on " + device_name(library.device()) + "; there the op has " + join(names, ", "));
}

Result bind_and_call(const OpLibrary& library, const Function& function, const Resources& resources,
                     std::span<const OpsmithValue> given) {
  Binder binder(library, function);
  return library.call(function, resources, binder.bind(given));
}

}  // namespace opsmith::runtime
