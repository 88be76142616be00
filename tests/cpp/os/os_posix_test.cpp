#include <sys/stat.h>

#include <thread>

#include "os/json_file.hpp"
#include "os/library.hpp"
#include "os/lock.hpp"
#include "os/process.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

using namespace std::chrono_literals;

TEST(Files, FailuresGiveThePathAndTheReason) {
  EXPECT_TRUE(fails_saying("cannot read /no/such: No such file", [] { read_file("/no/such"); }));
  EXPECT_TRUE(fails_saying("cannot write /dev/full: No space left", [] { write_file("/dev/full", "x"); }));
}

TEST(JsonFile, APipeOrADeviceIsNotRead) {
  const Tree tree;
  ASSERT_EQ(mkfifo((tree / "pipe").c_str(), 0600), 0);
  std::filesystem::create_symlink("/dev/zero", tree / "zeros");
  for (const char* name : {"pipe", "zeros"}) {
    EXPECT_TRUE(fails_saying("not a plain file", [&] { read_json_file(tree / name); })) << name;
  }
}

TEST(Library, FindsSymbolsOnlyInWhatIsLoaded) {
  EXPECT_NE(find_loaded_symbol("libc.so.6", "malloc"), nullptr);
  EXPECT_EQ(find_loaded_symbol("libc.so.6", "no_such_symbol"), nullptr);
  EXPECT_EQ(find_loaded_symbol("libresolv.so.2", "malloc"), nullptr);
  EXPECT_TRUE(fails_saying("libabsent.so", [] { const Library library("libabsent.so"); }));
}

TEST(Process, ArgumentsStayText) { EXPECT_EQ(output_of({"/bin/echo", "$(id) 'a'  *"}, 30s), "$(id) 'a'  *\n"); }

TEST(Process, ReportsStatusAndBothStreams) {
  ProcessGroup group;
  group.start(7, {"/bin/sh", "-c", "echo out; echo err >&2; exit 3"});
  const auto finished = group.wait_for_any(30s);
  ASSERT_TRUE(finished);
  EXPECT_EQ(finished->id, 7U);
  EXPECT_EQ(finished->status, 3);
  EXPECT_EQ(finished->output, "out\nerr\n");
  EXPECT_EQ(group.running(), 0U);
}

TEST(Process, TakesMoreOutputThanAPipeHolds) {
  EXPECT_EQ(output_of({"/bin/sh", "-c", "head -c 1000000 /dev/zero"}, 30s).size(), 1000000U);
}

TEST(Process, MissingAndHungProgramsAreErrors) {
  EXPECT_TRUE(fails_saying("cannot run /no/such", [] { output_of({"/no/such"}, 30s); }));
  EXPECT_TRUE(fails_saying("did not answer in time", [] { output_of({"/bin/sleep", "60"}, 50ms); }));
}

TEST(Process, GrandchildrenDieWithTheGroup) {
  const Tree tree;
  FileLock held_by_grandchild(tree / "lock");
  {
    ProcessGroup group;
    group.start(0, {"/bin/sh", "-c", R"(flock "$0" sh -c 'touch "$0"; sleep 60' "$1" & wait)", tree / "lock",
                    tree / "started"});
    while (!is_file(tree / "started")) ASSERT_FALSE(group.wait_for_any(10ms));
    ASSERT_EQ(held_by_grandchild.try_take(), FileLock::Attempt::kBusy);
  }
  for (int tries = 0; tries < 500 && held_by_grandchild.try_take() == FileLock::Attempt::kBusy; ++tries) {
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_EQ(held_by_grandchild.try_take(), FileLock::Attempt::kTaken);
}

}  // namespace
}  // namespace opsmith
