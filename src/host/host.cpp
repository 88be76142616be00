// libopsmith: the builder and the runtime behind host_abi.h.
#include <memory>
#include <string>

#include "build/provide.hpp"
#include "host/boundary.hpp"
#include "os/environment.hpp"
#include "runtime/call_error.hpp"
#include "runtime/isa.hpp"
#include "runtime/named_call.hpp"
#include "runtime/thread_pool.hpp"

namespace runtime = opsmith::runtime;

struct OpsmithOp {
  int32_t isa = runtime::allowed_isa();
  runtime::ThreadPool pool{opsmith::usable_cores()};
  std::shared_ptr<const runtime::OpLibrary> library;
};

namespace opsmith {
namespace {

void store(runtime::Result returned, OpsmithValue& result) {
  if (result.kind == OPSMITH_NONE) return;
  result.as = {};
  if (const auto* flag = std::get_if<bool>(&returned)) result.as.integer = *flag ? 1 : 0;
  if (const auto* integer = std::get_if<int64_t>(&returned)) result.as.integer = *integer;
  if (const auto* real = std::get_if<double>(&returned)) result.as.real = *real;
  if (auto* handle = std::get_if<runtime::OwnedHandle>(&returned)) {
    result.as.handle = new runtime::OwnedHandle(std::move(*handle));
  }
}

// A function's signature is only its author's word.
bool is_of_kind(const runtime::Result& returned, int32_t kind) {
  switch (kind) {
    case OPSMITH_BOOL: return std::holds_alternative<bool>(returned);
    case OPSMITH_INT: return std::holds_alternative<int64_t>(returned);
    case OPSMITH_FLOAT: return std::holds_alternative<double>(returned);
    case OPSMITH_HANDLE:
      return std::holds_alternative<runtime::OwnedHandle>(returned) || std::holds_alternative<std::monostate>(returned);
    default: return true;
  }
}

void call(OpsmithOp& op, const char* name, void* stream, std::span<const OpsmithValue> arguments,
          OpsmithValue& result) try {
  const runtime::Function& function = runtime::function_named(*op.library, name);
  if (result.kind != OPSMITH_NONE && result.kind != function.signature.result) {
    runtime::refuse(std::string("the call asks for ") + runtime::describe_kind(result.kind) +
                    ", but the signature is " + function.signature_text);
  }
  const runtime::Resources resources{.stream = stream, .isa = op.isa, .threads = op.pool.threads()};
  runtime::Result returned = runtime::bind_and_call(*op.library, function, resources, arguments);
  if (!is_of_kind(returned, result.kind)) {
    throw runtime::CallError(OPSMITH_FAILED, "its result does not match its signature, " + function.signature_text);
  }
  store(std::move(returned), result);
} catch (const runtime::CallError& error) {
  throw runtime::CallError(error.status(), std::string(name) + ": " + error.what());
}

}  // namespace

std::shared_ptr<const runtime::OpLibrary> open_library(const char* name_or_folder, OpsmithDevice device,
                                                       OpsmithSink progress) {
  const Folders folders = find_folders();
  Request request;
  if (device.type == OPSMITH_DEVICE_CUDA) {
    request.backend = Backend::kCuda;
    request.device = device.index;
  }
  const Observer observer{.progress = [&](const std::string& line) { send(progress, line.c_str()); }};
  return runtime::OpLibrary::load(provide(folders, find_op(folders, name_or_folder), request, observer).library,
                                  device);
}

}  // namespace opsmith

int32_t opsmith_open(const char* name_or_folder, OpsmithDevice device, OpsmithSink progress, OpsmithOp** op,
                     OpsmithSink error) {
  return opsmith::status_of(error, [&] {
    auto opened = std::make_unique<OpsmithOp>();
    opened->library = opsmith::open_library(name_or_folder, device, progress);
    *op = opened.release();
  });
}

int32_t opsmith_call(OpsmithOp* op, const char* function, void* stream, const OpsmithValue* arguments, int32_t count,
                     OpsmithValue* result, OpsmithSink error) {
  return opsmith::status_of(
      error, [&] { opsmith::call(*op, function, stream, {arguments, static_cast<size_t>(count)}, *result); });
}

void opsmith_close(OpsmithOp* op) { delete op; }

void opsmith_destroy_handle(void* handle) { delete static_cast<runtime::OwnedHandle*>(handle); }
