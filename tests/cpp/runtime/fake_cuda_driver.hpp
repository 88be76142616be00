// What an op needs in order to play a kernel for the fake driver.
#pragma once

#include <cstdint>

#include "opsmith/abi.h"

// Turns a GPU address into the host address behind it, and back. Reading a GPU address directly crashes.
inline void* other_side(void* address) {
  constexpr uintptr_t kUnmapped = uintptr_t{1} << 54;
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kUnmapped);  // NOLINT(*-no-int-to-ptr)
}

// The next synchronisation reports an illegal address.
extern "C" OPSMITH_EXPORT void fault_on_gpu();
