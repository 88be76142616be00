#include "bridge/binding.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include "runtime/call_error.hpp"

namespace opsmith::bridge {
namespace {

using runtime::describe_kind;
using runtime::Parameter;
using runtime::widen;

std::string name_of(const Parameter& parameter, std::optional<size_t> item) {
  return item ? parameter.name + "[" + std::to_string(*item) + "]" : parameter.name;
}

size_t count_written_by_handle(const Argument& argument) {
  return argument.written_by_handle == nullptr ? 0 : static_cast<size_t>(PyTuple_Size(argument.written_by_handle));
}

class Binder {
 public:
  Binder(const runtime::OpLibrary& library, const runtime::Function& function, Scratch& scratch)
      : library_(library), function_(function), parameters_(function.signature.parameters), scratch_(scratch) {}

  Binding bind(const PythonCall& call, std::span<const Argument> given) {
    const std::span ordered = put_in_order(call, given);
    size_t most_written = 0;
    for (size_t index = 0; index < ordered.size(); ++index) {
      if (parameters_[index].written) most_written += std::max<size_t>(ordered[index]->item_count, 1);
      if (parameters_[index].kind != OPSMITH_HANDLE) continue;
      most_written += count_written_by_handle(*ordered[index]);
      for (const Argument& item : ordered[index]->items()) most_written += count_written_by_handle(item);
    }
    written_ = scratch_.allocate<PyObject*>(most_written);

    const std::span values = scratch_.allocate<OpsmithValue>(ordered.size());
    for (size_t index = 0; index < ordered.size(); ++index) {
      const Parameter& parameter = parameters_[index];
      values[index] = parameter.list ? list_value(parameter, *ordered[index]) : value(parameter, *ordered[index], {});
    }
    return {values, written_.first(written_count_)};
  }

 private:
  std::span<const Argument*> put_in_order(const PythonCall& call, std::span<const Argument> given) {
    if (call.positional_count > parameters_.size()) {
      wrong_type("got " + std::to_string(given.size()) + " arguments, which is too many");
    }
    const std::span ordered = scratch_.allocate<const Argument*>(parameters_.size());
    for (size_t index = 0; index < given.size(); ++index) {
      const auto keyword = static_cast<Py_ssize_t>(index) - static_cast<Py_ssize_t>(call.positional_count);
      const size_t place = keyword < 0 ? index : place_of(PyTuple_GetItem(call.keywords, keyword));
      if (ordered[place] != nullptr) wrong_type(parameters_[place].name + " was given twice");
      ordered[place] = &given[index];
    }
    for (size_t place = 0; place < ordered.size(); ++place) {
      if (ordered[place] == nullptr) wrong_type(parameters_[place].name + " is missing");
    }
    return ordered;
  }

  size_t place_of(PyObject* keyword) const {
    const std::string name = to_string(keyword);
    const auto found = std::ranges::find(parameters_, name, &Parameter::name);
    if (found == parameters_.end()) wrong_type("there is no argument named " + name);
    return static_cast<size_t>(found - parameters_.begin());
  }

  OpsmithValue list_value(const Parameter& parameter, const Argument& list) {
    if (list.value.kind != OPSMITH_LIST) {
      wrong_type(parameter.name + " must be a list or a tuple, but is " + type_name(list.object));
    }
    const std::span items = scratch_.allocate<OpsmithValue>(list.item_count);
    for (size_t index = 0; index < items.size(); ++index) items[index] = value(parameter, list.items()[index], index);
    return {.kind = OPSMITH_LIST, .count = static_cast<int64_t>(items.size()), .as = {.items = items.data()}};
  }

  OpsmithValue value(const Parameter& parameter, const Argument& argument, std::optional<size_t> item) {
    OpsmithValue bound = parameter.kind == OPSMITH_TENSOR ? argument.value : widen(as_scalar(argument), parameter.kind);
    if (bound.kind == OPSMITH_NONE && parameter.optional) return bound;
    if (bound.kind != parameter.kind) {
      wrong_type(name_of(parameter, item) + " must be " + describe_kind(parameter.kind) +
                 (parameter.optional ? " or None" : "") + ", but is " + type_name(argument.object));
    }
    if (bound.kind == OPSMITH_HANDLE) {
      for (size_t index = 0; index < count_written_by_handle(argument); ++index) {
        written_[written_count_++] = PyTuple_GetItem(argument.written_by_handle, static_cast<Py_ssize_t>(index));
      }
      return argument.handle->argument_for(library_);
    }
    if (bound.kind == OPSMITH_TENSOR) bound.as.tensor = &argument.view.tensor;
    if (parameter.written) {
      const TensorView& view = argument.view;
      if (view.why_unwritable != nullptr) {
        runtime::refuse(name_of(parameter, item) + " is written, but " + view.why_unwritable);
      }
      if (view.torch_tensor != nullptr) written_[written_count_++] = view.torch_tensor;
    }
    return bound;
  }

  [[noreturn]] void wrong_type(const std::string& problem) const {
    raise(PyExc_TypeError, function_.name + ": " + problem + "; the signature is " + function_.signature_text);
  }

  const runtime::OpLibrary& library_;
  const runtime::Function& function_;
  std::span<const Parameter> parameters_;
  Scratch& scratch_;
  std::span<PyObject*> written_;
  size_t written_count_ = 0;
};

}  // namespace

Binding bind(const runtime::OpLibrary& library, const runtime::Function& function, const PythonCall& call,
             const Arguments& arguments, Scratch& scratch) {
  return Binder(library, function, scratch).bind(call, arguments.given);
}

}  // namespace opsmith::bridge
