#include "engine/generation_memory.hpp"

#include <algorithm>
#include <utility>

namespace opsmith::engine {

GenerationMemory::GenerationMemory(std::shared_ptr<runtime::Allocator> allocator, OpsmithDevice device)
    : allocator_(std::move(allocator)), stream_(device, nullptr), copies_(device) {}

void GenerationMemory::use_stream(void* handle) {
  if (handle == stream_.handle()) return;
  stream_.wait();
  stream_ = runtime::Stream(stream_.device(), handle);
}

void GenerationMemory::reserve(Block& block, int64_t bytes) const {
  if (bytes <= block.bytes) return;
  block = {};
  block = {allocator_->allocate(bytes), nullptr, bytes};
}

void GenerationMemory::reserve_with_twin(Block& block, int64_t bytes) const {
  constexpr int64_t kMinBytes = 8192;
  if (bytes <= block.bytes) return;
  const int64_t roomy = std::max(2 * bytes, kMinBytes);
  Block larger{allocator_->allocate(roomy), allocator_->allocate_host(roomy), roomy};
  // The allocator may hand out memory that work on the model's stream still uses, and the copies run on others.
  wait();
  block = std::move(larger);
}

void GenerationMemory::upload(const Block& block, int64_t bytes) const {
  copies_.upload(stream_, block.device.get(), block.host.get(), bytes);
}

runtime::Event GenerationMemory::download(const Block& block, int64_t bytes) const {
  return copies_.download(stream_, block.host.get(), block.device.get(), bytes);
}

void GenerationMemory::wait() const {
  stream_.wait();
  copies_.wait();
}

}  // namespace opsmith::engine
