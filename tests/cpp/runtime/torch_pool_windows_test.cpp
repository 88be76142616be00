#include "bridge/torch_pool.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <thread>
#include <vector>

#include "os/library.hpp"

namespace opsmith::bridge {
namespace {

TEST(TorchPool, SharesALoopAmongTheThreadsOfTorchsOpenMp) {
  EXPECT_FALSE(TorchPool().is_reachable());
  Library torch(FAKE_TORCH);
  torch.keep_loaded();
  reinterpret_cast<void (*)(int)>(torch.symbol("omp_set_num_threads"))(3);
  TorchPool pool;
  ASSERT_TRUE(pool.is_reachable());

  using Visitors = std::vector<std::thread::id>;
  Visitors visitors(30);
  const OpsmithTask visit = [](int64_t begin, int64_t end, void* closure) {
    std::fill_n(static_cast<Visitors*>(closure)->begin() + begin, end - begin, std::this_thread::get_id());
  };
  const auto [count, parallel_for, closure] = pool.threads(3);
  parallel_for(closure, 30, 1, visit, &visitors);
  EXPECT_EQ(std::count(visitors.begin(), visitors.end(), std::thread::id()), 0);
  EXPECT_EQ(std::set(visitors.begin(), visitors.end()).size(), 3U);
}

}  // namespace
}  // namespace opsmith::bridge
