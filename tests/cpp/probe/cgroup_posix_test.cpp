#include "os/cgroup.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

constexpr const char* kMeminfo = "MemTotal:       1000 kB\nMemFree:  10 kB\nMemAvailable:    800 kB\n";

TEST(Cgroup, Version2TakesTheTightestGroupAbove) {
  const Tree root;
  root.write("proc/meminfo", kMeminfo);
  root.write("proc/self/cgroup", "0::/pod/box\n");
  root.write("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  root.write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/box/memory.max", "max\n");
  EXPECT_EQ(quota_in_cores(root / ""), std::nullopt);
  EXPECT_EQ(capped_memory(root / "").total, 1024000U);
  EXPECT_EQ(capped_memory(root / "").free, 819200U);

  root.write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  root.write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  root.write("sys/fs/cgroup/pod/memory.max", "5000\n");
  root.write("sys/fs/cgroup/pod/memory.current", "4000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n");
  EXPECT_EQ(quota_in_cores(root / ""), 3);
  EXPECT_EQ(capped_memory(root / "").total, 5000U);
  EXPECT_EQ(capped_memory(root / "").free, 3500U);
}

TEST(Cgroup, Version1InAContainerThatMountsOnlyItsOwnGroup) {
  const Tree root;
  root.write("proc/meminfo", kMeminfo);
  root.write("proc/self/cgroup", "5:cpuset:/other\n4:memory:/docker/a/job\n3:cpu,cpuacct:/docker/a\n");
  root.write("proc/self/mountinfo",
             "1 0 0:1 /docker/a /c/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
             "2 0 0:2 /docker/a /c/memory ro - cgroup cgroup rw,memory\n");
  root.write("c/cpu/cpu.cfs_quota_us", "-1\n");
  root.write("c/cpu/cpu.cfs_period_us", "100000\n");
  root.write("c/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(quota_in_cores(root / ""), std::nullopt);
  EXPECT_EQ(capped_memory(root / "").free, 819200U);

  root.write("c/cpu/cpu.cfs_quota_us", "50000\n");
  root.write("c/memory/job/memory.limit_in_bytes", "5000\n");
  root.write("c/memory/job/memory.usage_in_bytes", "4000\n");
  root.write("c/memory/job/memory.stat", "inactive_file 1\ntotal_inactive_file 2000\n");
  EXPECT_EQ(quota_in_cores(root / ""), 1);
  EXPECT_EQ(capped_memory(root / "").free, 3000U);
}

TEST(Cgroup, NothingIsKnownWithoutProc) {
  const Tree root;
  EXPECT_EQ(quota_in_cores(root / ""), std::nullopt);
  EXPECT_EQ(capped_memory(root / "").free, std::nullopt);
}

}  // namespace
}  // namespace opsmith
