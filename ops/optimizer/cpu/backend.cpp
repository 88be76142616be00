// Shares a call's elements out among the threads, as if its slots were one long tensor.
#include "backend.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "cpu/kernels.hpp"

namespace opsmith::optimizer {
namespace {

// Less work than this does not repay waking a thread.
constexpr int64_t kFewestTiles = (1 << 14) / kTile;
constexpr int64_t kMostTiles = (1 << 18) / kTile;

class Tiles {
 public:
  explicit Tiles(std::span<const Slot> slots) : slots_(slots) {
    starts_.reserve(slots.size() + 1);
    for (const Slot& slot : slots) starts_.push_back(starts_.back() + ceil_div<int64_t>(slot.count, kTile));
  }

  int64_t count() const { return starts_.back(); }

  template <class Body>
  void for_each_stretch(int64_t begin, int64_t end, Body body) const {
    auto place = static_cast<size_t>(std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1);
    for (; place < slots_.size() && starts_[place] < end; ++place) {
      const Slot& slot = slots_[place];
      body(Stretch{slot, static_cast<int64_t>(place), std::max<int64_t>(begin - starts_[place], 0) * kTile,
                   std::min((end - starts_[place]) * kTile, slot.count)});
    }
  }

 private:
  std::span<const Slot> slots_;
  std::vector<int64_t> starts_{0};
};

// Threads take parts as they come free, so that one slow core does not hold up the rest.
template <class Body>
void share_out(const Context& context, int64_t tiles, int64_t parts, Body body) {
  std::atomic<int64_t> next = 0;
  context.parallel_for(std::min<int64_t>(context.threads(), ceil_div(tiles, kFewestTiles)), 1, [&](int64_t, int64_t) {
    for (int64_t part = next++; part < parts; part = next++) body(part);
  });
}

// Calls body(part, stretch), and returns the number of parts: at most kSumCount, whatever the number of threads.
template <class Body>
int64_t for_each_summed_part(const Context& context, std::span<const Slot> slots, Body body) {
  const Tiles tiles(slots);
  const int64_t length = std::max(ceil_div<int64_t>(tiles.count(), kSumCount), kFewestTiles);
  const int64_t parts = ceil_div(tiles.count(), length);
  share_out(context, tiles.count(), parts, [&](int64_t part) {
    tiles.for_each_stretch(part * length, (part + 1) * length, [&](const Stretch& stretch) { body(part, stretch); });
  });
  return parts;
}

template <class Body>
void for_each_count(const Settings& settings, std::span<const Slot> slots, Body body) {
  with_count_type(settings, [&](auto number) {
    for (const Slot& slot : slots) {
      if (slot.step != nullptr) body(*static_cast<decltype(number)*>(slot.step));
    }
  });
}

}  // namespace

void check_counts(const Settings& settings, std::span<const Slot> slots) {
  for_each_count(settings, slots, [](auto count) {
    require(can_raise(count), "a step count must be 0 or more, and in float32 below 16777216, but is ", double{count});
  });
}

void step_slots(const Context& context, const Settings& settings, std::span<const Slot> slots) {
  if (settings.skipped()) return;
  for_each_count(settings, slots, [](auto& count) { count += 1; });
  const Tiles tiles(slots);
  const int64_t length = std::clamp(tiles.count() / (int64_t{16} * context.threads()), kFewestTiles, kMostTiles);
  const auto kernel = OPSMITH_FOR_ISA(context.isa(), step_stretch);
  share_out(context, tiles.count(), ceil_div(tiles.count(), length), [&](int64_t part) {
    tiles.for_each_stretch(part * length, (part + 1) * length,
                           [&](const Stretch& stretch) { kernel(settings, stretch); });
  });
}

void add_gradient_squares(const Context& context, std::span<const Slot> slots, double* sums) {
  const auto kernel = OPSMITH_FOR_ISA(context.isa(), sum_of_squares);
  for_each_summed_part(context, slots, [&](int64_t part, const Stretch& stretch) { sums[part] += kernel(stretch); });
}

void step_lamb(const Context& context, const Lamb& lamb, const Slot& slot, double* sums, float* ratio) {
  const auto update_moments = OPSMITH_FOR_ISA(context.isa(), lamb_moments);
  const auto update_param = OPSMITH_FOR_ISA(context.isa(), lamb_param);
  const int64_t parts = for_each_summed_part(context, {&slot, 1}, [&](int64_t part, const Stretch& stretch) {
    const LambSquares squares = update_moments(lamb, stretch);
    sums[part] = squares.param;
    sums[kSumCount + part] = squares.direction;
  });
  const float trust = lamb.trust_ratio(std::accumulate(sums, sums + parts, 0.0),
                                       std::accumulate(sums + kSumCount, sums + kSumCount + parts, 0.0));
  for_each_summed_part(context, {&slot, 1},
                       [&](int64_t /*part*/, const Stretch& stretch) { update_param(lamb, stretch, trust); });
  *ratio = trust;
}

}  // namespace opsmith::optimizer
