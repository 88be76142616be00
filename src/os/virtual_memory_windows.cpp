#include "os/system_windows.hpp"
#include "os/virtual_memory.hpp"

namespace opsmith {

std::shared_ptr<std::byte> reserve_addresses(size_t bytes) {
  void* start = VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS);
  if (start == nullptr) return nullptr;
  return {static_cast<std::byte*>(start), [](std::byte* range) { VirtualFree(range, 0, MEM_RELEASE); }};
}

bool commit_memory(std::byte* start, size_t bytes) {
  return VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE) != nullptr;
}

// Windows' heap does so by itself.
void release_free_memory() {}

}  // namespace opsmith
