#include "runtime/overlap.hpp"

#include <gtest/gtest.h>

#include <set>
#include <vector>

namespace opsmith::runtime {
namespace {

bool overlaps(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  OpsmithTensor tensor{};
  tensor.ndim = static_cast<int32_t>(shape.size());
  tensor.shape = shape.data();
  tensor.strides = strides.data();
  return elements_may_overlap(tensor);
}

TEST(Overlap, AcceptsOrdinaryViews) {
  EXPECT_FALSE(overlaps({}, {}));
  EXPECT_FALSE(overlaps({2, 3, 4}, {12, 4, 1}));
  EXPECT_FALSE(overlaps({2, 3, 4}, {1, 8, 2}));
  EXPECT_FALSE(overlaps({3, 3}, {5, 2}));
  EXPECT_FALSE(overlaps({3, 4}, {-4, -1}));
  EXPECT_FALSE(overlaps({1, 4}, {0, 1}));
  EXPECT_FALSE(overlaps({5, 0}, {0, 1}));
}

TEST(Overlap, FindsExpandedAxesAndWindows) {
  EXPECT_TRUE(overlaps({2}, {0}));
  EXPECT_TRUE(overlaps({2, 2}, {1, 1}));
  EXPECT_TRUE(overlaps({4, 3}, {2, 1}));
}

TEST(Overlap, MissesNoCollision) {
  for (int64_t code = 0; code < 1000; ++code) {
    const std::vector<int64_t> strides = {code % 10 - 3, code / 10 % 10 - 3, code / 100};
    std::set<int64_t> offsets;
    for (int64_t index = 0; index < 12; ++index) {
      offsets.insert(index / 6 * strides[0] + index / 2 % 3 * strides[1] + index % 2 * strides[2]);
    }
    EXPECT_TRUE(offsets.size() == 12 || overlaps({2, 3, 2}, strides)) << code;
  }
}

}  // namespace
}  // namespace opsmith::runtime
