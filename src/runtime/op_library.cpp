#include "runtime/op_library.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"
#include "runtime/overlap.hpp"

namespace opsmith::runtime {
namespace {

constexpr int64_t kErrorCapacity = 1024;

const OpsmithTable* table_of(const Library& library, const std::filesystem::path& file) {
  const auto get_table = reinterpret_cast<OpsmithTableGetter>(library.symbol(OPSMITH_TABLE_SYMBOL));
  const OpsmithTable* table = get_table != nullptr ? get_table() : nullptr;
  if (table == nullptr) {
    throw Error(to_utf8(file) + " has no " OPSMITH_TABLE_SYMBOL "; list the op's functions with OPSMITH_OP(...)");
  }
  if (table->abi_version != OPSMITH_ABI_VERSION) {
    throw Error(to_utf8(file) + " was built for version " + std::to_string(table->abi_version) +
                " of the op interface, but this opsmith needs version " + std::to_string(OPSMITH_ABI_VERSION) +
                "; build it again with `opsmith build`");
  }
  return table;
}

bool overlaps_itself(const OpsmithValue& value) {
  if (value.kind == OPSMITH_LIST) return std::any_of(value.as.items, value.as.items + value.count, overlaps_itself);
  return value.kind == OPSMITH_TENSOR && elements_may_overlap(*value.as.tensor);
}

void check_arguments(const Function& function, std::span<const OpsmithValue> arguments) {
  const std::vector<Parameter>& parameters = function.signature.parameters;
  if (arguments.size() != parameters.size()) {
    refuse("the signature is " + function.signature_text + ", but the call has " + std::to_string(arguments.size()) +
           " arguments");
  }
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (parameters[index].written && overlaps_itself(arguments[index])) {
      refuse(parameters[index].name +
             " is written, but has elements that share memory, as an expanded tensor does; pass a contiguous copy");
    }
  }
}

}  // namespace

OwnedHandle::~OwnedHandle() {
  if (library_ == nullptr) return;
  try {
    const auto gpu = library_->enter_device();
    library_->table_->destroy_handle(raw_);
  } catch (const Error&) {
    // The GPU is out of reach, as after a fork or at exit. The host's share is still to be freed.
    library_->table_->destroy_handle(raw_);
  }
}

OpsmithDevice OwnedHandle::device() const { return library_->device_; }

OpsmithValue OwnedHandle::argument_for(const OpLibrary& library) const {
  if (library.table_ != library_->table_ || !same_device(library.device_, device())) {
    refuse("a handle was made by another op, build or device; make a new one with this op");
  }
  return {.kind = OPSMITH_HANDLE, .count = 0, .as = {.handle = raw_}};
}

std::shared_ptr<const OpLibrary> OpLibrary::load(const std::filesystem::path& file, OpsmithDevice device) {
  return std::shared_ptr<OpLibrary>(new OpLibrary(file, device));
}

OpLibrary::OpLibrary(const std::filesystem::path& file, OpsmithDevice device)
    : library_(std::filesystem::absolute(file)), device_(device), table_(table_of(library_, file)) {
  for (const OpsmithFunction& row : std::span(table_->functions, static_cast<size_t>(table_->function_count))) {
    functions_.push_back({row.name, row.signature, parse_signature(row.signature), row.entry});
  }
  if (device.type == OPSMITH_DEVICE_CUDA) {
    cuda_code_ = CudaCode::keep(std::filesystem::absolute(file), device.index, driver_.emplace());
  }
}

const Function* OpLibrary::find(std::string_view name) const {
  const auto found = std::ranges::find(functions_, name, &Function::name);
  return found != functions_.end() ? &*found : nullptr;
}

Result OpLibrary::call(const Function& function, const Resources& resources,
                       std::span<const OpsmithValue> arguments) const {
  check_arguments(function, arguments);
  std::array<char, kErrorCapacity> message;
  message.front() = message.back() = '\0';
  const OpsmithContext context = {.device = device_,
                                  .stream = resources.stream,
                                  .isa = resources.isa,
                                  .threads = resources.threads.count,
                                  .parallel_for = resources.threads.parallel_for,
                                  .pool = resources.threads.pool,
                                  .error = message.data(),
                                  .error_capacity = kErrorCapacity - 1};
  const auto gpu = enter_device();
  if (driver_) cuda_code_->note_launch(*driver_, resources.stream);
  OpsmithValue result{};
  const int32_t status = function.entry(&context, arguments.data(), static_cast<int32_t>(arguments.size()), &result);
  if (status != OPSMITH_OK) throw CallError(status, message.data());
  Result adopted = adopt(result);
  if (driver_ && resources.waits && !driver_->is_capturing(resources.stream))
    driver_->wait_for_stream(resources.stream);
  return adopted;
}

std::optional<CurrentGpu> OpLibrary::enter_device() const {
  if (!driver_) return std::nullopt;
  return std::optional<CurrentGpu>(std::in_place, *driver_, device_.index);
}

Result OpLibrary::adopt(const OpsmithValue& value) const {
  switch (value.kind) {
    case OPSMITH_BOOL: return value.as.integer != 0;
    case OPSMITH_INT: return value.as.integer;
    case OPSMITH_FLOAT: return value.as.real;
    case OPSMITH_HANDLE:
      return value.as.handle != nullptr ? OwnedHandle(shared_from_this(), value.as.handle) : Result();
    default: return {};
  }
}

}  // namespace opsmith::runtime
