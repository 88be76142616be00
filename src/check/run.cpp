#include "check/run.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/entry.hpp"
#include "check/memory.hpp"
#include "check/script.hpp"
#include "os/environment.hpp"
#include "resolve/gpu_target.hpp"
#include "runtime/device.hpp"
#include "runtime/isa.hpp"
#include "runtime/named_call.hpp"
#include "runtime/thread_pool.hpp"

namespace opsmith::check {

namespace fs = std::filesystem;

namespace {

static_assert(std::endian::native == std::endian::little, "an element's bytes are taken to be its word's first");

OpsmithDevice first_gpu_for(const fs::path& library) {
  const std::optional<Entry> entry = read_entry(library.parent_path());
  if (!entry) throw Error("the record beside " + to_utf8(library) + " is missing or damaged; build the op again");
  const Driver driver = probe_driver();
  if (driver.gpus.empty()) throw Error("there is no GPU to run on: " + driver.problem);
  for (int index = 0; index < std::ssize(driver.gpus); ++index) {
    if (fit_of(entry->architectures, entry->toolkit_version, target_gpus(driver, index, 0)) != Fit::kNone) {
      return {OPSMITH_DEVICE_CUDA, index};
    }
  }
  throw Error("the library holds " + join(names_of(entry->architectures), ", ") + " from CUDA " +
              cuda_version_name(entry->toolkit_version) + ", which does not run on " +
              describe(target_gpus(driver, std::nullopt, 0)) + " under this driver");
}

void compare_result(const runtime::Result& result, const Call& call) {
  const OpsmithValue& wanted = call.returns;
  if (wanted.kind == OPSMITH_NONE) return;
  const double real = runtime::widen(wanted, OPSMITH_FLOAT).as.real;
  std::string found = "no number";
  if (const auto* number = std::get_if<double>(&result)) {
    if (is_close(*number, real, call.tolerance)) return;
    found = show(*number);
  } else if (std::holds_alternative<int64_t>(result) || std::holds_alternative<bool>(result)) {
    const int64_t integer = std::holds_alternative<bool>(result) ? std::get<bool>(result) : std::get<int64_t>(result);
    if (wanted.kind == OPSMITH_FLOAT ? static_cast<double>(integer) == real : integer == wanted.as.integer) return;
    found = std::to_string(integer);
  }
  throw Error("returned " + found + ", but should return " +
              (wanted.kind == OPSMITH_FLOAT ? show(real) : std::to_string(wanted.as.integer)));
}

class Runner {
 public:
  Runner(const Script& script, const runtime::OpLibrary& library, Memory& memory)
      : script_(script), library_(library), memory_(memory) {
    for (const TensorData& data : script.tensors) tensors_.push_back(place(data));
  }

  // A handle may point into earlier ones.
  ~Runner() {
    while (!results_.empty()) results_.pop_back();
  }

  void run(Backend backend) {
    for (const Call& call : script_.calls) {
      try {
        results_.push_back(call.only_on.value_or(backend) == backend ? make(call) : runtime::Result());
      } catch (const Error& error) {
        throw Error("call " + std::to_string(results_.size() + 1) + " (" + call.function + "): " + error.what());
      }
    }
  }

 private:
  OpsmithTensor place(const TensorData& data) {
    const size_t width = data.type.bytes();
    std::vector<std::byte> bytes(data.elements.size() * width);
    for (size_t at = 0; at < data.elements.size(); ++at) std::memcpy(&bytes[at * width], &data.elements[at], width);
    std::vector<int64_t>& strides = strides_.emplace_back(data.shape.size(), 1);
    for (size_t axis = strides.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * data.shape[axis];
    return {.data = memory_.copy_in(bytes),
            .device = library_.device(),
            .ndim = static_cast<int32_t>(data.shape.size()),
            .type = {data.type.code, data.type.bits, 1},
            .shape = data.shape.data(),
            .strides = strides.data(),
            .byte_offset = 0};
  }

  runtime::Result make(const Call& call) {
    const runtime::Function& function = runtime::function_named(library_, call.function);
    const runtime::Resources resources{.isa = runtime::allowed_isa(), .threads = pool_.threads()};
    runtime::Result result = runtime::bind_and_call(library_, function, resources, put_in_order(call, function));
    memory_.wait();
    compare_result(result, call);
    for (const Expectation& expectation : call.expectations) compare(expectation, call.tolerance);
    return result;
  }

  std::vector<OpsmithValue> put_in_order(const Call& call, const runtime::Function& function) {
    const std::vector<runtime::Parameter>& parameters = function.signature.parameters;
    const std::string signature = "; the signature is " + function.signature_text;
    for (const auto& given : call.arguments) {
      if (std::ranges::count(parameters, given.first, &runtime::Parameter::name) == 0) {
        throw Error("there is no argument named " + given.first + signature);
      }
    }
    std::vector<OpsmithValue> values;
    for (const runtime::Parameter& parameter : parameters) {
      if (!call.arguments.contains(parameter.name)) throw Error(parameter.name + " is missing" + signature);
      values.push_back(value_of(call.arguments.at(parameter.name)));
    }
    return values;
  }

  OpsmithValue value_of(const Argument& argument) {
    OpsmithValue value = argument.value;
    if (value.kind == OPSMITH_STRING) value.as.string = argument.text.c_str();
    if (value.kind == OPSMITH_TENSOR) value.as.tensor = &tensors_[argument.source];
    if (value.kind == OPSMITH_HANDLE) {
      value.as.handle = std::get_if<runtime::OwnedHandle>(&results_[argument.source]);
      if (value.as.handle == nullptr) throw Error("call " + std::to_string(argument.source + 1) + " gave no handle");
    }
    if (value.kind == OPSMITH_LIST) {
      std::vector<OpsmithValue>& items = lists_.emplace_back();
      for (const Argument& item : argument.items) items.push_back(value_of(item));
      value.count = std::ssize(items);
      value.as.items = items.data();
    }
    return value;
  }

  void compare(const Expectation& expectation, double tolerance) {
    const TensorData& initial = script_.tensors[expectation.tensor];
    const ElementType& type = initial.type;
    std::vector<std::byte> bytes(expectation.elements.size() * type.bytes());
    memory_.copy_out(tensors_[expectation.tensor].data, bytes);
    for (size_t at = 0; at < expectation.elements.size(); ++at) {
      uint64_t found = 0;
      std::memcpy(&found, &bytes[at * type.bytes()], type.bytes());
      if (matches(type, found, expectation.elements[at], tolerance)) continue;
      const char* verb =
          integer_value(type, found) == integer_value(type, initial.elements[at]) ? " is still " : " is ";
      throw Error("element " + std::to_string(at) + " of " + expectation.argument + verb + show(type, found) +
                  ", but should be " + show(type, expectation.elements[at]));
    }
  }

  const Script& script_;
  const runtime::OpLibrary& library_;
  Memory& memory_;
  runtime::ThreadPool pool_{usable_cores()};
  std::vector<OpsmithTensor> tensors_;
  std::deque<std::vector<int64_t>> strides_;
  std::deque<std::vector<OpsmithValue>> lists_;
  std::deque<runtime::Result> results_;
};

}  // namespace

void run_check(const fs::path& op_folder, Backend backend, const fs::path& library) {
  const fs::path file = op_folder / kScriptName;
  // A broken link is a mistake to report, not an op without a check.
  const Script script = fs::exists(fs::symlink_status(file)) ? read_script(file) : Script();
  const OpsmithDevice device = backend == Backend::kCuda ? first_gpu_for(library) : runtime::kCpu;
  const auto loaded = runtime::OpLibrary::load(library, device);
  const auto memory = memory_on(device);
  Runner(script, *loaded, *memory).run(backend);
}

}  // namespace opsmith::check
