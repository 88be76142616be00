// A GPU's memory. An arena is a range of reserved addresses, to whose end physical memory is mapped as it grows.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/allocators.hpp"
#include "runtime/device.hpp"
#include "runtime/gpu.hpp"

namespace opsmith::runtime {
namespace {

// These three are laid out as cuda.h's CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
struct MemoryLocation {
  int type = 1;  // CU_MEM_LOCATION_TYPE_DEVICE
  int device;
};

struct MemoryProperties {
  int type = 1;  // CU_MEM_ALLOCATION_TYPE_PINNED
  int handle_types = 0;
  MemoryLocation location;
  void* windows_attributes = nullptr;
  uint64_t flags = 0;
};

struct MemoryAccess {
  MemoryLocation location;
  int flags = 3;  // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
};

constexpr int kHasVirtualMemory = 102;  // CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
constexpr int kMinimumGranularity = 0;  // CU_MEM_ALLOC_GRANULARITY_MINIMUM
constexpr uint64_t kNoFlags = 0;

size_t gpu_available(const Gpu& gpu) {
  size_t free = 0;
  size_t total = 0;
  gpu.call("cuMemGetInfo_v2", &free, &total);
  return free;
}

[[noreturn]] void throw_gpu_is_full(const Gpu& gpu, size_t wanted) {
  throw_out_of_memory(device_name({OPSMITH_DEVICE_CUDA, gpu.ordinal()}), wanted, gpu_available(gpu));
}

class GpuArena final : public Arena {
 public:
  GpuArena(std::shared_ptr<const Gpu> gpu, std::byte* start, size_t most, size_t granule)
      : gpu_(std::move(gpu)), start_(start), most_(most), granule_(granule) {}
  GpuArena(const GpuArena&) = delete;
  GpuArena& operator=(const GpuArena&) = delete;

  ~GpuArena() override {
    gpu_->clean_up("cuCtxSynchronize");
    std::byte* chunk = start_;
    for (const size_t bytes : chunks_) {
      gpu_->clean_up("cuMemUnmap", chunk, bytes);
      chunk += bytes;
    }
    gpu_->clean_up("cuMemAddressFree", start_, round_up_to(most_, granule_));
  }

  std::byte* grow(size_t bytes, Stream& /*stream*/) override {
    check_reserved(bytes, most_);
    if (bytes > size_) extend(round_up_to(bytes, granule_) - size_);
    return start_;
  }

 private:
  void extend(size_t bytes) {
    chunks_.reserve(chunks_.size() + 1);
    const MemoryProperties properties{.location = {.device = gpu_->device()}};
    uint64_t physical = 0;
    const int created = gpu_->attempt("cuMemCreate", &physical, bytes, &properties, kNoFlags);
    if (created == Gpu::kOutOfMemory) throw_gpu_is_full(*gpu_, bytes);
    gpu_->check(created, "cuMemCreate");

    std::byte* end = start_ + size_;
    const int mapped = gpu_->attempt("cuMemMap", end, bytes, size_t{0}, physical, kNoFlags);
    gpu_->clean_up("cuMemRelease", physical);  // the mapping keeps it
    gpu_->check(mapped, "cuMemMap");

    const MemoryAccess access{.location = properties.location};
    const int opened = gpu_->attempt("cuMemSetAccess", end, bytes, &access, size_t{1});
    if (opened != 0) gpu_->clean_up("cuMemUnmap", end, bytes);
    gpu_->check(opened, "cuMemSetAccess");
    chunks_.push_back(bytes);
    size_ += bytes;
  }

  std::shared_ptr<const Gpu> gpu_;
  std::byte* start_;
  size_t most_;
  size_t granule_;
  size_t size_ = 0;
  std::vector<size_t> chunks_;  // the size of each mapping
};

class GpuAllocator final : public Allocator {
 public:
  explicit GpuAllocator(int ordinal) : gpu_(std::make_shared<const Gpu>(ordinal)) {}

  Buffer allocate(size_t bytes) override {
    std::byte* start = nullptr;
    const int status = gpu_->attempt("cuMemAlloc_v2", &start, std::max<size_t>(bytes, 1));
    if (status == Gpu::kOutOfMemory) throw_gpu_is_full(*gpu_, bytes);
    gpu_->check(status, "cuMemAlloc_v2");
    return freed_by("cuMemFree_v2", start);
  }

  Buffer allocate_host(size_t bytes) override {
    std::byte* start = nullptr;
    gpu_->call("cuMemAllocHost_v2", &start, std::max<size_t>(bytes, 1));
    return freed_by("cuMemFreeHost", start);
  }

  std::unique_ptr<Arena> reserve(size_t most) override {
    int supported = 0;
    gpu_->call("cuDeviceGetAttribute", &supported, kHasVirtualMemory, gpu_->device());
    const MemoryProperties properties{.location = {.device = gpu_->device()}};
    size_t granule = 0;
    std::byte* start = nullptr;
    if (supported != 0 &&
        gpu_->attempt("cuMemGetAllocationGranularity", &granule, &properties, kMinimumGranularity) == 0 &&
        gpu_->attempt("cuMemAddressReserve", &start, round_up_to(most, granule), granule, start, kNoFlags) == 0) {
      return std::make_unique<GpuArena>(gpu_, start, most, granule);
    }
    return Allocator::reserve(most);
  }

  size_t available() override { return gpu_available(*gpu_); }

 private:
  Buffer freed_by(const char* name, std::byte* start) const {
    return {start, [gpu = gpu_, name](std::byte* buffer) {
              gpu->clean_up("cuCtxSynchronize");
              gpu->clean_up(name, buffer);
            }};
  }

  std::shared_ptr<const Gpu> gpu_;
};

}  // namespace

std::shared_ptr<Allocator> gpu_allocator(int ordinal) { return std::make_shared<GpuAllocator>(ordinal); }

}  // namespace opsmith::runtime
