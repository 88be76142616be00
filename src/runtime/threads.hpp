// The threads that a call may use, and how work is shared among them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "opsmith/abi.h"

namespace opsmith::runtime {

inline void run_serially(void* /*pool*/, int64_t count, int64_t /*grain*/, OpsmithTask task, void* closure) {
  if (count > 0) task(0, count, closure);
}

// The threading fields of OpsmithContext. By default, only the calling thread.
struct Threads {
  int32_t count = 1;
  decltype(OpsmithContext::parallel_for) parallel_for = run_serially;
  void* pool = nullptr;
};

// One parallel_for.
struct Loop {
  int64_t count = 0;
  int64_t grain = 1;
  OpsmithTask task = nullptr;
  void* closure = nullptr;

  // How many of `threads` get a range.
  int32_t parts(int32_t threads) const {
    return static_cast<int32_t>(std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, threads));
  }

  // Runs one of `parts` ranges, whose lengths differ by one at most.
  void run_part(int64_t part, int64_t parts) const {
    const auto start = [&](int64_t index) { return index * (count / parts) + std::min(index, count % parts); };
    if (count > 0) task(start(part), start(part + 1), closure);
  }
};

}  // namespace opsmith::runtime
