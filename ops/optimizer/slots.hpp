// A call's tensors, checked and gathered for the back ends.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/floats.hpp"
#include "common/layout.hpp"
#include "opsmith/op.hpp"
#include "rules.hpp"

namespace opsmith::optimizer {

struct Layouts {
  Layout of[kRoles];
};

// One parameter with all that belongs to it. Elements are numbered in the order of the parameter's memory.
struct Slot {
  Floats arrays[kRoles];
  int64_t count = 0;
  void* step = nullptr;                // see Settings::wide_counts
  std::unique_ptr<Layouts> layouts{};  // null if every array is flat

  // The role that a rule steps. The parameter then gets the master rounded.
  Role weights() const { return arrays[kMaster] ? kMaster : kParam; }
};

// `guide` is the one of `tensors` that sets the shape and the order of the elements.
Slot slot_of(const std::array<Tensor, kRoles>& tensors, const Tensor& guide);

// By role. Those that the rule does not keep are empty.
using Lists = std::array<const List<Tensor>*, kRoles>;

std::vector<Slot> gather_slots(Rule rule, const Lists& lists, const List<Tensor>& steps);

// Slots that have a gradient alone.
std::vector<Slot> gather_gradients(const List<Tensor>& grads);

// One float32 element, or null for an absent tensor.
float* scalar_of(const Tensor& tensor);

}  // namespace opsmith::optimizer
