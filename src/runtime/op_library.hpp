// One back end of an op, loaded and ready to call.
//
//   const auto library = OpLibrary::load(file, kCpu);
//   ThreadPool pool(usable_cores());
//   library->call(*library->find("scale"), {.isa = allowed_isa(), .threads = pool.threads()}, arguments);
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "opsmith/abi.h"
#include "os/library.hpp"
#include "runtime/cuda_code.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/signature.hpp"
#include "runtime/threads.hpp"

namespace opsmith::runtime {

class OpLibrary;

struct Function {
  std::string name;
  std::string signature_text;
  Signature signature;
  OpsmithEntry entry = nullptr;
};

// What a call may use besides its arguments.
struct Resources {
  void* stream = nullptr;
  int32_t isa = OPSMITH_ISA_BASELINE;
  Threads threads{};
  bool waits = false;  // for a GPU's work to end, unless the stream is being captured
};

// Owns what a function returned, and keeps its library loaded. The tensors that it was made from must outlive it.
class OwnedHandle {
 public:
  OwnedHandle(OwnedHandle&&) noexcept = default;
  OwnedHandle& operator=(OwnedHandle&&) = delete;
  ~OwnedHandle();

  OpsmithDevice device() const;
  const std::shared_ptr<const OpLibrary>& library() const { return library_; }

  // Throws CallError unless `library` is the same loaded code as made the handle, on the same device.
  OpsmithValue argument_for(const OpLibrary& library) const;

 private:
  friend class OpLibrary;
  OwnedHandle(std::shared_ptr<const OpLibrary> library, void* raw) : library_(std::move(library)), raw_(raw) {}

  std::shared_ptr<const OpLibrary> library_;  // null once moved from
  void* raw_;
};

using Result = std::variant<std::monostate, bool, int64_t, double, OwnedHandle>;

// Any number of threads may use one at once.
class OpLibrary : public std::enable_shared_from_this<OpLibrary> {
 public:
  // Every call will run on `device`. Throws Error unless the file is an op library of this interface version.
  static std::shared_ptr<const OpLibrary> load(const std::filesystem::path& file, OpsmithDevice device);

  OpsmithDevice device() const { return device_; }
  const std::vector<Function>& functions() const { return functions_; }

  // Null if there is none of that name.
  const Function* find(std::string_view name) const;

  // Throws CallError with the op's status and message, or if a tensor to be written has overlapping elements.
  Result call(const Function& function, const Resources& resources, std::span<const OpsmithValue> arguments) const;

 private:
  friend class OwnedHandle;
  OpLibrary(const std::filesystem::path& file, OpsmithDevice device);

  std::optional<CurrentGpu> enter_device() const;
  Result adopt(const OpsmithValue& value) const;

  Library library_;
  OpsmithDevice device_;
  const OpsmithTable* table_;
  std::vector<Function> functions_;
  std::optional<CudaDriver> driver_;
  std::shared_ptr<CudaCode> cuda_code_;
};

}  // namespace opsmith::runtime
