// What Linux's control groups, of either version, leave this process. `root` is the folder that holds proc and sys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace opsmith {

// The tightest quota of the process's group and those above it, rounded up to whole cores. Nothing if there is none.
std::optional<int> quota_in_cores(const std::filesystem::path& root);

// In bytes. Cache that the kernel can drop counts as free.
struct Memory {
  std::optional<uint64_t> total;
  std::optional<uint64_t> free;
};

// The machine's memory, capped by the process's group and those above it.
Memory capped_memory(const std::filesystem::path& root);

}  // namespace opsmith
