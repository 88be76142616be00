#include "build/run.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

// The output of the CompileError that the command causes, or else what happened.
std::string verdict_on(const Command& command) {
  const Tree tree;
  try {
    run_plan({tree / "", {}, {}, {"link", command}, ""}, "x", 1, {});
    return "passed";
  } catch (const CompileError& error) {
    return error.output();
  } catch (const Error& error) {
    const std::string message = error.what();
    return message.substr(message.rfind("fix: "), 14);
  }
}

#ifdef _WIN32
Command saying(const std::string& line, int status) { return {PUPPET, "say", line + "\n", "", std::to_string(status)}; }
Command crashing() { return {PUPPET, "crash"}; }
#else
Command saying(const std::string& line, int status) {
  return {"/bin/sh", "-c", "echo $0; exit $1", line, std::to_string(status)};
}
Command crashing() { return {"/bin/sh", "-c", "kill -s KILL $$"}; }
#endif

TEST(Run, BlamesTheCodeOnlyWhenTheMachineIsNotAtFault) {
  EXPECT_EQ(verdict_on(saying("", 0)), "passed");
  EXPECT_EQ(verdict_on(saying("no such type", 1)), "no such type\n");
  EXPECT_EQ(verdict_on(saying("ptxas fatal", 255)), "ptxas fatal\n");
  EXPECT_EQ(verdict_on(crashing()), "fix: build it ");
  EXPECT_EQ(verdict_on(saying("Killed signal terminated program cc1plus", 1)), "fix: build it ");
  EXPECT_EQ(verdict_on(saying("a.o: No space left on device", 1)), "fix: make room");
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
