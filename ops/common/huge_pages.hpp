#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace opsmith {

// For a large output that is about to be written whole. It is usually fresh memory, and faulting that in 4 KiB at a
// time takes several times as long as filling it.
inline void ask_for_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr int64_t kHugePage = int64_t{1} << 21;
  const auto before = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kHugePage);
  if (bytes >= 2 * kHugePage)
    madvise(static_cast<char*>(start) + before, (bytes - before) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace opsmith
