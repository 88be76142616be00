#include "check/memory.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "runtime/cuda_driver.hpp"

namespace opsmith::check {
namespace {

class HostMemory : public Memory {
 public:
  void* copy_in(std::span<const std::byte> content) override {
    void* address = blocks_.emplace_back(content.size() / sizeof(Chunk) + 1).data();
    std::ranges::copy(content, static_cast<std::byte*>(address));
    return address;
  }

  void copy_out(const void* address, std::span<std::byte> content) override {
    std::copy_n(static_cast<const std::byte*>(address), content.size(), content.begin());
  }

  // A call on the CPU has finished when it returns.
  void wait() override {}

 private:
  struct alignas(256) Chunk {
    std::array<std::byte, 256> bytes;
  };

  std::vector<std::vector<Chunk>> blocks_;
};

// A CUdeviceptr is passed as a pointer is on every 64-bit system.
class GpuMemory : public Memory {
 public:
  explicit GpuMemory(int ordinal) : gpu_(driver_, ordinal) {
    driver_.find("cuMemAlloc_v2", allocate_);
    driver_.find("cuMemFree_v2", free_);
    driver_.find("cuMemcpyHtoD_v2", upload_);
    driver_.find("cuMemcpyDtoH_v2", download_);
    driver_.find("cuCtxSynchronize", synchronize_);
    driver_.find("cuGetErrorString", describe_);
  }

  ~GpuMemory() override {
    for (void* block : blocks_) free_(block);
  }

  void* copy_in(std::span<const std::byte> content) override {
    void* address = nullptr;
    // The driver refuses a size of zero.
    check(allocate_(&address, std::max<size_t>(content.size(), 1)), "cannot allocate GPU memory");
    blocks_.push_back(address);
    if (!content.empty()) check(upload_(address, content.data(), content.size()), "cannot copy to the GPU");
    return address;
  }

  void copy_out(const void* address, std::span<std::byte> content) override {
    if (!content.empty()) check(download_(content.data(), address, content.size()), "cannot copy from the GPU");
  }

  void wait() override { check(synchronize_(), "failed on the GPU"); }

 private:
  void check(int status, const std::string& complaint) const {
    if (status == 0) return;
    const char* reason = nullptr;
    describe_(status, &reason);
    throw Error(complaint + ": " + (reason != nullptr ? reason : "CUDA error " + std::to_string(status)));
  }

  runtime::CudaDriver driver_;
  runtime::CurrentGpu gpu_;
  std::vector<void*> blocks_;
  int (*allocate_)(void** address, size_t bytes) = nullptr;
  int (*free_)(void* address) = nullptr;
  int (*upload_)(void* to, const void* from, size_t bytes) = nullptr;
  int (*download_)(void* to, const void* from, size_t bytes) = nullptr;
  int (*synchronize_)() = nullptr;
  int (*describe_)(int status, const char** text) = nullptr;
};

}  // namespace

std::unique_ptr<Memory> memory_on(OpsmithDevice device) {
  if (device.type == OPSMITH_DEVICE_CUDA) return std::make_unique<GpuMemory>(device.index);
  return std::make_unique<HostMemory>();
}

}  // namespace opsmith::check
