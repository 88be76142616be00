// Counters in memory that two processes share. They hold no lock, so one that dies cannot block the other.
#pragma once

#include "opsmith/op.hpp"

namespace opsmith::optimizer {

// Whoever sees the new value also sees all that this thread wrote before.
void raise_counter(const Context& context, const Tensor& counter);

// False if the counter is still below `least` after that long.
bool await_counter(const Context& context, const Tensor& counter, int64_t least, double seconds);

}  // namespace opsmith::optimizer
