#include <thread>

#include "os/environment.hpp"
#include "os/foreground.hpp"
#include "os/lock.hpp"
#include "os/system_windows.hpp"
#include "set_variable.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

using namespace std::chrono_literals;

std::string echoed(const Command& words) { return "[" + join(words, "][") + "]"; }

std::string output_with(Command start, const Command& words) {
  start.insert(start.end(), words.begin(), words.end());
  return output_of(start, 60s);
}

TEST(Process, ArgumentsStayText) {
  const Command words = {"", "a b", R"(say "hi")", R"(C:\my dir\)", R"(\\"\)", "*", "%PATH%", "a&b", "\t\n", "é日本😀"};
  EXPECT_EQ(output_with({PUPPET, "echo"}, words), echoed(words));
}

TEST(Process, ArgumentsStayTextThroughCmdAndBatchFiles) {
  const Tree tree;
  tree.write("my tools (é)/pass.cmd", "@\"" + to_utf8(*find_program(PUPPET)) + "\" echo %*\r\n");
  const Command words = {"plain", "", "a b", "a&echo b", "a|b", "<a>", "(a)", "!OS!", "a=b,c;d", R"(C:\my dir\)", "é"};
  EXPECT_EQ(output_with({to_utf8(tree / "my tools (é)/pass")}, words), echoed(words));
  EXPECT_EQ(output_with({"cmd", "/c", to_utf8(*find_program(PUPPET)), "echo"}, words), echoed(words));
  EXPECT_EQ(output_of({"cmd", "/c", "echo \"a b\"&& echo c"}, 60s), "\"a b\"\r\nc\r\n");
}

TEST(Process, CmdExpandsNoVariableInAnArgument) {
  if (windows::system_function<void()>(L"ntdll.dll", "wine_get_version") != nullptr) {
    GTEST_SKIP() << "Wine's cmd expands what an expansion gave, so nothing can escape a percent sign there";
  }
  EXPECT_EQ(output_with({"cmd", "/c", to_utf8(*find_program(PUPPET)), "echo"}, {"%OS%", "5%"}), "[%OS%][5%]");
}

TEST(Process, ReportsStatusAndBothStreams) {
  ProcessGroup group;
  group.start(7, {PUPPET, "say", "out", "err", "130"});
  const auto finished = group.wait_for_any(60s);
  ASSERT_TRUE(finished);
  EXPECT_EQ(finished->id, 7U);
  EXPECT_EQ(finished->status, 130);
  EXPECT_EQ(finished->output, "outerr");
  EXPECT_EQ(group.running(), 0U);
}

TEST(Process, OutputIsBoundedAndInUtf8) {
  const std::vector<Answer> answers = ask_all({{PUPPET, "flood", "9000000"}, {PUPPET, "legacy"}}, 60s);
  EXPECT_EQ(answers[0].output.size(), kMostOutput);
  EXPECT_EQ(answers[1].output, "20°");
}

TEST(Process, MissingHungAndCrashedProgramsAreErrors) {
  const Tree tree;
  for (const char* missing : {"C:/no/such.exe", "no_such", "C:/no/such.bat"}) {
    EXPECT_TRUE(fails_saying(std::string("cannot run ") + missing, [&] { output_of({missing}, 60s); }));
  }
  EXPECT_EQ(ask_all({{PUPPET, "hold", to_utf8(tree / "lock")}}, 50ms)[0].failure, "did not answer in time");
  EXPECT_EQ(ask_all({{PUPPET, "crash"}}, 60s)[0].failure, "crashed with exception 0xc0000005");
}

TEST(Process, VariablesHaveNoCase) {
  set_variable("Opsmith_Mixed", "old");
  EXPECT_EQ(environment_variable("OPSMITH_MIXED"), "old");
  EXPECT_EQ(variables_starting_with("OPSMITH_MIX"), (std::map<std::string, std::string>{{"OPSMITH_MIXED", "old"}}));
  const Tree tree;
  const std::vector<Answer> answers = ask_all({{PUPPET, "variable", "Opsmith_Mixed"}, {PUPPET, "variable", "Tmp"}}, 60s,
                                              tree / "é", {{"OPSMITH_MIXED", "新"}});
  EXPECT_EQ(answers[0].output, "新");
  EXPECT_EQ(answers[1].output, to_utf8(tree / "é"));
}

TEST(Process, OtherHandlesAreNotInherited) {
  SECURITY_ATTRIBUTES inheritable{sizeof inheritable, nullptr, TRUE};
  const windows::Handle event(CreateEventW(&inheritable, TRUE, FALSE, nullptr));
  output_of({PUPPET, "signal", std::to_string(reinterpret_cast<uintptr_t>(event.get()))}, 60s);
  EXPECT_EQ(WaitForSingleObject(event.get(), 0), DWORD{WAIT_TIMEOUT});
}

// A descendant that lives for as long as it holds a lock.
class Descendant : public testing::Test {
 protected:
  std::string lock_file() const { return to_utf8(tree_ / "lock"); }
  std::string mark() const { return lock_file() + ".held"; }
  bool has_started() const { return is_file(path_from_utf8(mark())); }
  bool is_alive() const { return FileLock(tree_ / "lock").try_take() == FileLock::Attempt::kBusy; }

  template <class Condition>
  static bool comes_true(Condition condition) {
    for (int tries = 0; tries < 3000 && !condition(); ++tries) std::this_thread::sleep_for(10ms);
    return condition();
  }

 private:
  Tree tree_;
};

TEST_F(Descendant, DoesNotDelayItsParentsAnswerAndDiesWithTheGroup) {
  {
    ProcessGroup group;
    group.start(0, {PUPPET, "leave", "\"" + to_utf8(*find_program(PUPPET)) + "\" hold \"" + lock_file() + "\""});
    EXPECT_EQ(group.wait_for_any(60s).value().output, "left");
    ASSERT_TRUE(comes_true([&] { return has_started(); }));
    ASSERT_TRUE(is_alive());
  }
  EXPECT_TRUE(comes_true([&] { return !is_alive(); }));
}

TEST_F(Descendant, DiesWhenTheGroupsOwnerIsKilled) {
  ProcessGroup group;
  group.start(0, {PUPPET, "own", mark(), PUPPET, "hold", lock_file()});
  EXPECT_EQ(group.wait_for_any(60s).value().status, 9);
  ASSERT_TRUE(has_started());
  EXPECT_TRUE(comes_true([&] { return !is_alive(); }));
}

TEST(Foreground, PassesOnOutputAndStatusAndKeepsALog) {
  const Tree tree;
  const Answer answer =
      ask_all({{PUPPET, "foreground", to_utf8(tree / "é.log"), PUPPET, "say", "a", "b", "3"}}, 60s)[0];
  EXPECT_EQ(answer.failure, "failed with status 3: ab");
  EXPECT_EQ(read_file(tree / "é.log"), "ab");
}

TEST(Foreground, SeeksTheProgramOnItsOwnPath) {
  const Tree tree;
  tree.write("a;b/tool.bat", "@exit /b 5\r\n");
  tree.write("a;b/notes.txt", "");
  EXPECT_EQ(run_in_foreground({"tool"}, {{"Path", "\"" + to_utf8(tree / "a;b") + "\""}}, {}).status, 5);
  EXPECT_EQ(run_in_foreground({"tool"}, {}, {}).status, kNotFound);
  EXPECT_EQ(run_in_foreground({to_utf8(tree / "a;b/notes.txt")}, {}, {}).status, kCannotRun);
}

TEST(FindProgram, FollowsPathextAndPassesOverTheCurrentFolder) {
  const Tree tree;
  for (const char* name : {"tool", "tool.js", "tool.cmd", "tool.exe"}) tree.write(name, "");
  const std::string endings = environment_variable("PATHEXT");
  set_variable("PATHEXT", ".JS;.CMD;.EXE");
  EXPECT_EQ(windows::find_program_on("tool", to_utf8(tree / "")), tree / "tool.cmd");
  EXPECT_EQ(find_program(to_utf8(tree / "tool.exe")), tree / "tool.exe");
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(tree / "");
  EXPECT_FALSE(find_program("tool"));
  EXPECT_TRUE(find_program("./tool"));
  std::filesystem::current_path(before);
  set_variable("PATHEXT", endings);
}

}  // namespace
}  // namespace opsmith
