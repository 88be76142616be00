#pragma once

#include <cstdint>

#include "common/isa_dispatch.hpp"
#include "lamb.hpp"
#include "slots.hpp"

namespace opsmith {

namespace optimizer {

// Elements are handled a tile at a time. Only a slot's last tile may be short.
inline constexpr int kTile = 64;

// Some of one slot's elements, from the start of a tile.
struct Stretch {
  const Slot& slot;
  int64_t place;  // of the slot in the call
  int64_t begin;
  int64_t end;
};

struct LambSquares {
  double param = 0;
  double direction = 0;
};

}  // namespace optimizer

OPSMITH_DECLARE_FOR_EACH_ISA(void step_stretch(const optimizer::Settings& settings, const optimizer::Stretch& stretch);
                             double sum_of_squares(const optimizer::Stretch& stretch);
                             optimizer::LambSquares lamb_moments(optimizer::Lamb lamb,
                                                                 const optimizer::Stretch& stretch);
                             void lamb_param(optimizer::Lamb lamb, const optimizer::Stretch& stretch, float ratio);)

}  // namespace opsmith
