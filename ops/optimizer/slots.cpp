#include "slots.hpp"

#include <algorithm>
#include <utility>

namespace opsmith::optimizer {
namespace {

constexpr const char* kListNames[kRoles] = {"params", "grads", "first", "second", "peak", "masters"};

using Tensors = std::array<Tensor, kRoles>;

// `guide` sets the order of the elements.
std::unique_ptr<Layouts> layouts_of(const Tensors& tensors, const Tensor& guide) {
  const auto is_plain = [](const Tensor& tensor) { return !tensor || tensor.contiguous(); };
  if (std::all_of(tensors.begin(), tensors.end(), is_plain)) return nullptr;
  const std::vector<int> order = memory_order(guide);
  auto layouts = std::make_unique<Layouts>();
  bool flat = true;
  for (int role = 0; role < kRoles; ++role) {
    if (tensors[role]) layouts->of[role] = layout_of(tensors[role], order);
    flat = flat && layouts->of[role].is_flat();
  }
  return flat ? nullptr : std::move(layouts);
}

void require_distinct(const Tensor& tensor, const Tensors& others, int roles) {
  for (int role = 0; role < roles; ++role) {
    const Tensor& other = others[role];
    require(other.data() != tensor.data() || tensor.count() == 0 || other.count() == 0, tensor.name(),
            " must not be the same memory as ", other.name());
  }
}

void require_length(const char* name, int64_t length, int64_t expected) {
  require(length == expected, name, " must have ", expected, " items, but has ", length);
}

void* scalar_data(const Tensor& tensor, Type type) {
  require(tensor.count() == 1, tensor.name(), " must have one element, but has ", tensor.count());
  return tensor.has_type(type).data();
}

// Threads would race for the shared elements. Parameters with gaps are let through, since they may interleave.
void require_params_apart(const std::vector<Slot>& slots) {
  std::vector<std::pair<uintptr_t, size_t>> starts;
  starts.reserve(slots.size());
  for (size_t place = 0; place < slots.size(); ++place) {
    const Slot& slot = slots[place];
    if (slot.count == 0 || (slot.layouts && !slot.layouts->of[kParam].is_flat())) continue;
    starts.emplace_back(reinterpret_cast<uintptr_t>(slot.arrays[kParam].data), place);
  }
  std::sort(starts.begin(), starts.end(), [](const auto& one, const auto& other) { return one.first < other.first; });
  for (size_t next = 1; next < starts.size(); ++next) {
    const auto [start, place] = starts[next - 1];
    const auto bytes = static_cast<uintptr_t>(slots[place].count * size_of(slots[place].arrays[kParam].type));
    require(start + bytes <= starts[next].first, "params[", static_cast<int64_t>(place),
            "] must not share memory with params[", static_cast<int64_t>(starts[next].second),
            "]\n  fix: step them in separate calls");
  }
}

}  // namespace

Slot slot_of(const Tensors& tensors, const Tensor& guide) {
  Slot slot;
  slot.count = guide.count();
  for (int role = 0; role < kRoles; ++role) {
    const Tensor& tensor = tensors[role];
    if (!tensor) continue;
    require_floats(tensor);
    slot.arrays[role] = {tensor.has_shape_of(guide).data(), tensor.type()};
    require_distinct(tensor, tensors, role);
  }
  if (tensors[kMaster]) tensors[kMaster].has_type(Type::kFloat32);
  slot.layouts = layouts_of(tensors, guide);
  return slot;
}

std::vector<Slot> gather_slots(Rule rule, const Lists& lists, const List<Tensor>& steps) {
  const int64_t count = lists[kParam]->size();
  for (int role = kGrad; role < kRoles; ++role) {
    const bool wanted = role == kGrad || keeps(rule, role) || (role == kMaster && lists[role]->size() > 0);
    require_length(kListNames[role], lists[role]->size(), wanted ? count : 0);
  }
  if (steps.size() > 0) require_length("steps", steps.size(), count);

  std::vector<Slot> slots;
  slots.reserve(static_cast<size_t>(count));
  const Type count_type = steps.size() > 0 && steps[0].type() == Type::kFloat64 ? Type::kFloat64 : Type::kFloat32;
  Tensors tensors;
  for (int64_t place = 0; place < count; ++place) {
    for (int role = 0; role < kRoles; ++role) {
      if (lists[role]->size() > 0) tensors[role] = (*lists[role])[place];
    }
    slots.push_back(slot_of(tensors, tensors[kParam]));
    if (steps.size() == 0) continue;
    const Tensor step = steps[place];
    slots.back().step = scalar_data(step, count_type);
    require_distinct(step, tensors, kRoles);
  }
  require_params_apart(slots);
  return slots;
}

std::vector<Slot> gather_gradients(const List<Tensor>& grads) {
  std::vector<Slot> slots;
  slots.reserve(static_cast<size_t>(grads.size()));
  Tensors tensors;
  for (int64_t place = 0; place < grads.size(); ++place) {
    tensors[kGrad] = grads[place];
    slots.push_back(slot_of(tensors, tensors[kGrad]));
  }
  return slots;
}

float* scalar_of(const Tensor& tensor) {
  if (!tensor) return nullptr;
  return static_cast<float*>(scalar_data(tensor, Type::kFloat32));
}

}  // namespace opsmith::optimizer
