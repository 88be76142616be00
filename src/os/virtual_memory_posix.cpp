#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "os/virtual_memory.hpp"

namespace opsmith {

std::shared_ptr<std::byte> reserve_addresses(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  // Faulting fresh memory in 4 KiB at a time takes several times as long as filling it.
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(start), [bytes](std::byte* range) { munmap(range, bytes); }};
}

bool commit_memory(std::byte* start, size_t bytes) { return mprotect(start, bytes, PROT_READ | PROT_WRITE) == 0; }

void release_free_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace opsmith
