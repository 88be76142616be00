#include "build/run.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

// The output of the CompileError that the script causes, or else what happened.
std::string verdict_on(const std::string& script) {
  const Tree tree;
  try {
    run_plan({tree / "", {}, {}, {"link", {"/bin/sh", "-c", script}}, ""}, "x", 1, {});
    return "passed";
  } catch (const CompileError& error) {
    return error.output();
  } catch (const Error& error) {
    const std::string message = error.what();
    return message.substr(message.rfind("fix: "), 14);
  }
}

TEST(Run, BlamesTheCodeOnlyWhenTheMachineIsNotAtFault) {
  EXPECT_EQ(verdict_on("true"), "passed");
  EXPECT_EQ(verdict_on("echo no such type; exit 1"), "no such type\n");
  EXPECT_EQ(verdict_on("echo ptxas fatal; exit 255"), "ptxas fatal\n");
  EXPECT_EQ(verdict_on("kill -s KILL $$"), "fix: build it ");
  EXPECT_EQ(verdict_on("echo Killed signal terminated program cc1plus; exit 1"), "fix: build it ");
  EXPECT_EQ(verdict_on("echo a.o: No space left on device; exit 1"), "fix: make room");
}

TEST(Run, JobsAreCappedByCoresAndMemory) {
  constexpr uint64_t kGiB = uint64_t{1} << 30;
  EXPECT_EQ(jobs_that_fit(64, 4 * kGiB), 4);
  EXPECT_EQ(jobs_that_fit(2, 100 * kGiB), 2);
  EXPECT_EQ(jobs_that_fit(8, 0), 1);
  EXPECT_EQ(jobs_that_fit(8, std::nullopt), 8);
}

}  // namespace
}  // namespace opsmith
