// What the implementations of memory.hpp share.
#pragma once

#include <string_view>

#include "runtime/memory.hpp"

namespace opsmith::runtime {

std::shared_ptr<Allocator> cpu_allocator();
std::shared_ptr<Allocator> gpu_allocator(int ordinal);

constexpr size_t round_up_to(size_t bytes, size_t granule) { return (bytes + granule - 1) / granule * granule; }

// `place` is such as "cuda:0".
[[noreturn]] void throw_out_of_memory(std::string_view place, size_t wanted, size_t available);

// Throws CallError(OPSMITH_OUT_OF_MEMORY) if an arena is asked to outgrow its reservation.
void check_reserved(size_t bytes, size_t most);

}  // namespace opsmith::runtime
