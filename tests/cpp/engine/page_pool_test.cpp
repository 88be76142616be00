#include "engine/page_pool.hpp"

#include <gtest/gtest.h>

namespace opsmith::engine {
namespace {

using Pages = std::vector<PageId>;
using PageTokens = std::vector<int32_t>;

Pages taken(PagePool& pool, int64_t count) {
  Pages pages;
  pool.take(count, pages);
  return pages;
}

bool always(int64_t /*pages*/) { return true; }

TEST(PagePool, ReusesFreePagesThenTheOldestCachedOnesAndOnlyThenGrows) {
  PagePool pool(1, 5, always);
  ASSERT_EQ(taken(pool, 3), (Pages{0, 1, 2}));
  pool.publish(0, -1, PageTokens{7});
  pool.publish(1, -1, PageTokens{8});
  for (const PageId page : {1, 0, 2}) pool.release(page);
  EXPECT_EQ(pool.cached(), 2);
  EXPECT_EQ(taken(pool, 1), Pages{2});
  EXPECT_EQ(taken(pool, 1), Pages{1});
  EXPECT_FALSE(pool.find(-1, PageTokens{8}));
  EXPECT_TRUE(pool.find(-1, PageTokens{7}));
  EXPECT_EQ(pool.size(), 3);
  EXPECT_EQ(taken(pool, 9).size(), 3U);
  EXPECT_EQ(pool.size(), 5);
}

TEST(PagePool, ComparesContentsWhenHashesCollide) {
  PagePool pool(2, 5, always, [](PrefixId, std::span<const int32_t>) { return uint64_t{0}; });
  taken(pool, 2);
  const PrefixId first = pool.publish(0, -1, PageTokens{1, 2}).prefix;
  EXPECT_EQ(pool.publish(1, first, PageTokens{1, 2}).page, 1);
  EXPECT_EQ(pool.find(-1, PageTokens{1, 2})->page, 0);
  EXPECT_EQ(pool.find(first, PageTokens{1, 2})->page, 1);
  EXPECT_FALSE(pool.find(-1, PageTokens{1, 3}));
  EXPECT_FALSE(pool.find(-3, PageTokens{1, 2}));
}

TEST(PagePool, ARefilledPageDoesNotInheritThePagesThatFollowedIt) {
  PagePool pool(1, 2, always);
  taken(pool, 2);
  pool.publish(1, pool.publish(0, -1, PageTokens{1}).prefix, PageTokens{2});
  pool.release(0);
  ASSERT_EQ(taken(pool, 1), Pages{0});
  EXPECT_FALSE(pool.find(pool.publish(0, -1, PageTokens{9}).prefix, PageTokens{2}));
}

TEST(PagePool, KeepsOneOfTwoEqualPages) {
  PagePool pool(1, 2, always);
  taken(pool, 2);
  pool.publish(0, -1, PageTokens{1});
  EXPECT_EQ(pool.publish(1, -1, PageTokens{1}).page, 0);
  pool.release(0);
  EXPECT_EQ(pool.in_use(), 1);
}

TEST(PagePool, TakesWhatMemoryAllowsAndTriesAgainLater) {
  int64_t memory = 4;
  PagePool pool(1, 100, [&](int64_t pages) { return pages <= memory; });
  EXPECT_EQ(taken(pool, 8).size(), 4U);
  EXPECT_EQ(pool.available(), 0);
  memory = 100;
  EXPECT_EQ(taken(pool, 1), Pages{4});
  EXPECT_EQ(pool.available(), 95);
}

}  // namespace
}  // namespace opsmith::engine
