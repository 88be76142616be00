// What each back end provides. Its arguments have been checked.
#pragma once

#include <span>

#include "lamb.hpp"
#include "slots.hpp"

namespace opsmith::optimizer {

inline constexpr int kSumCount = 1024;

// Refuses a step count that cannot be raised. A GPU's are out of the host's reach, so there `step_slots` asserts it.
void check_counts(const Settings& settings, std::span<const Slot> slots);

void step_slots(const Context& context, const Settings& settings, std::span<const Slot> slots);

// Which of the kSumCount `sums` an element goes to depends only on the slots' sizes.
void add_gradient_squares(const Context& context, std::span<const Slot> slots, double* sums);

// `sums` is a workspace of 2 * kSumCount. `ratio` gets the trust ratio.
void step_lamb(const Context& context, const Lamb& lamb, const Slot& slot, double* sums, float* ratio);

}  // namespace opsmith::optimizer
