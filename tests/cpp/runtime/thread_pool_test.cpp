#include "runtime/thread_pool.hpp"

#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <set>
#include <thread>
#include <vector>

namespace opsmith::runtime {
namespace {

template <class Body>
void parallel_for(ThreadPool& pool, int64_t count, int64_t grain, Body body) {
  const OpsmithTask task = [](int64_t begin, int64_t end, void* closure) {
    for (int64_t index = begin; index < end; ++index) (*static_cast<Body*>(closure))(index);
  };
  const Threads threads = pool.threads();
  threads.parallel_for(threads.pool, count, grain, task, &body);
}

bool visits_each_item_once(ThreadPool& pool, int64_t count, int64_t grain) {
  std::vector<int> visits(count);
  parallel_for(pool, count, grain, [&](int64_t index) { ++visits[index]; });
  return visits == std::vector<int>(count, 1);
}

size_t threads_used(ThreadPool& pool, int64_t count, int64_t grain) {
  std::vector<std::thread::id> ids(count);
  parallel_for(pool, count, grain, [&](int64_t index) { ids[index] = std::this_thread::get_id(); });
  return std::set(ids.begin(), ids.end()).size();
}

TEST(ThreadPool, CoversEveryCountAndGrain) {
  ThreadPool pool(4);
  for (int64_t count = 0; count < 40; ++count) {
    for (const int64_t grain : {0, 1, 3, 100}) EXPECT_TRUE(visits_each_item_once(pool, count, grain)) << count;
  }
}

TEST(ThreadPool, GivesEachThreadOneItem) {
  ThreadPool pool(5);
  EXPECT_EQ(pool.threads().count, 5);
  EXPECT_EQ(threads_used(pool, 5, 1), 5U);
}

TEST(ThreadPool, RespectsTheGrain) {
  ThreadPool pool(4);
  EXPECT_EQ(threads_used(pool, 19, 10), 1U);
  EXPECT_EQ(threads_used(pool, 20, 10), 2U);
}

TEST(ThreadPool, WakesWorkersWheneverTheyFallAsleep) {
  ThreadPool pool(3);
  for (int pause = 0; pause < 2000; pause += 25) {
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    EXPECT_EQ(threads_used(pool, 3, 1), 3U);
  }
}

TEST(ThreadPool, RunsNestedLoops) {
  ThreadPool pool(3);
  parallel_for(pool, 3, 1, [&](int64_t /*index*/) { EXPECT_TRUE(visits_each_item_once(pool, 10, 1)); });
}

TEST(ThreadPool, ServesSeveralCallers) {
  ThreadPool pool(3);
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int round = 0; round < 200; ++round) EXPECT_TRUE(visits_each_item_once(pool, 17, 1));
    });
  }
  for (std::thread& caller : callers) caller.join();
}

// Where the system forks, that is how a death test gets its child.
TEST(ThreadPoolDeathTest, WorksInAForkedChild) {
  ThreadPool pool(3);
  ASSERT_EQ(threads_used(pool, 3, 1), 3U);
  EXPECT_EXIT(std::_Exit(static_cast<int>(threads_used(pool, 3, 1))), testing::ExitedWithCode(3), "");
}

}  // namespace
}  // namespace opsmith::runtime
