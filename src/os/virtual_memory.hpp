// Addresses reserved ahead of the memory behind them.
#pragma once

#include <cstddef>
#include <memory>

namespace opsmith {

// A multiple of the page size on every system.
inline constexpr size_t kCommitGranule = size_t{1} << 16;

// Takes no memory, and cannot be touched until it is committed. Null if the process has no such range left.
std::shared_ptr<std::byte> reserve_addresses(size_t bytes);

// Makes part of a reserved range usable. It starts a multiple of kCommitGranule into the range. False if the system
// has no memory for it.
bool commit_memory(std::byte* start, size_t bytes);

// Gives the system the heap's free pages, where the C library would otherwise keep those that lie between live blocks.
void release_free_memory();

}  // namespace opsmith
