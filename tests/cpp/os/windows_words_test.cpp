#include "os/windows_words.hpp"

#include <random>

#include "support.hpp"

namespace opsmith::windows {
namespace {

using Words = std::vector<std::string>;

// The reader's side, by the rules that Microsoft gives for C programs.
Words read_back(const std::string& line) {
  Words words;
  for (size_t at = 0; at < line.size(); ++at) {
    std::string& word = words.emplace_back();
    for (bool is_quoted = false; at < line.size() && (is_quoted || (line[at] != ' ' && line[at] != '\t')); ++at) {
      const size_t after = std::min(line.find_first_not_of('\\', at), line.size());
      if (line[after] != '"') {
        word += line[at];
        continue;
      }
      const size_t backslashes = after - at;
      word.append(backslashes / 2, '\\');
      at = after;
      if (backslashes % 2 == 1) {
        word += '"';
      } else if (is_quoted && line[at + 1] == '"') {
        word += line[++at];
      } else {
        is_quoted = !is_quoted;
      }
    }
  }
  return words;
}

Words random_command(const std::string& program, std::mt19937& random) {
  constexpr std::string_view kLetters = "a\\\\\"\" \t&|<>^()!";
  Words words(1 + random() % 4);
  for (std::string& word : words) {
    for (size_t left = random() % 7; left > 0; --left) word += kLetters[random() % kLetters.size()];
  }
  words[0] = program;
  return words;
}

std::string line_of(const Words& command) { return invocation_of(command, "cmd.exe").line; }

TEST(WindowsLine, QuotesOnlyWhatNeedsIt) {
  EXPECT_EQ(line_of({"C:/a b/c.exe", "/O2", R"(d\e\)", "", R"(f g\)", R"(h\"i)", "*"}),
            R"("C:\a b\c.exe" /O2 d\e\ "" "f g\\" "h\\\"i" "*")");
}

TEST(WindowsLine, IsReadBackAsItWasGiven) {
  std::mt19937 random(1);  // NOLINT(cert-msc*,bugprone-random-generator-seed): repeatable on purpose
  for (int round = 0; round < 2000; ++round) {
    const Words command = random_command("a b.exe", random);
    ASSERT_EQ(read_back(line_of(command)), command);
  }
}

TEST(WindowsLine, ShowsCmdNoSyntaxOutsideQuotes) {
  constexpr std::string_view kStart = R"("cmd.exe" /d /v:off /s /c ")";
  std::mt19937 random(2);  // NOLINT(cert-msc*,bugprone-random-generator-seed): repeatable on purpose
  for (int round = 0; round < 2000; ++round) {
    const Words command = random_command("a&b.bat", random);
    const std::string whole = line_of(command);
    ASSERT_TRUE(whole.starts_with(kStart) && whole.ends_with('"')) << whole;
    const std::string line = whole.substr(kStart.size(), whole.size() - kStart.size() - 1);
    bool is_quoted = false;
    for (const char letter : line) {
      is_quoted = is_quoted != (letter == '"');
      ASSERT_TRUE(is_quoted || std::string_view("&|<>^()").find(letter) == std::string_view::npos) << line;
    }
    ASSERT_EQ(read_back(line), command);
  }
}

TEST(WindowsLine, KnowsABatchFileHoweverItIsSpelt) {
  for (const char* name : {"a.bat", "A.CMD", "a.Bat. ."}) EXPECT_EQ(invocation_of({name}, "shell").program, "shell");
  EXPECT_EQ(invocation_of({"a.bat/b.exe"}, "shell").program, R"(a.bat\b.exe)");
}

TEST(WindowsLine, KeepsCmdFromExpandingVariables) {
  const Invocation invocation = invocation_of({"a.bat", "%OS%"}, "cmd.exe");
  EXPECT_EQ(invocation.line, R"("cmd.exe" /d /v:off /s /c "a.bat "%OPSMITH_PERCENT%OS%OPSMITH_PERCENT%"")");
  EXPECT_TRUE(invocation.needs_percent_variable);
}

TEST(WindowsLine, OneWordAfterSlashCIsALineAndSeveralAreText) {
  EXPECT_EQ(line_of({"cmd.exe", "/u", "/C", R"(a "b" & c)"}), R"("cmd.exe" /d /v:off /s /u /C "a "b" & c")");
  EXPECT_EQ(line_of({"cmd.exe", "/c", "a", "&", "c"}), R"("cmd.exe" /d /v:off /s /c "a "&" c")");
}

TEST(WindowsLine, RefusesWhatItCannotCarry) {
  EXPECT_TRUE(fails_saying("line break", [] { line_of({"a.bat", "b\nc"}); }));
  EXPECT_TRUE(fails_saying("null character", [] { line_of({"a.exe", std::string(1, '\0')}); }));
  EXPECT_TRUE(fails_saying("cannot hold a quote", [] { line_of({"a\" b.exe"}); }));
}

TEST(WindowsPath, ListsMayHaveQuotesAndGaps) {
  EXPECT_EQ(split_folders(R"(C:\a b;;"C:\c;d";)"), (Words{R"(C:\a b)", R"(C:\c;d)"}));
}

TEST(WindowsPath, TakesAndLosesTheLongPrefix) {
  for (const auto& [plain, prefixed] : {std::pair(R"(C:\a)", R"(\\?\C:\a)"), std::pair(R"(\\s\a)", R"(\\?\UNC\s\a)"),
                                        std::pair(R"(\\?\Volume{1}\a)", R"(\\?\Volume{1}\a)")}) {
    EXPECT_EQ(with_long_prefix(plain), prefixed);
    EXPECT_EQ(without_long_prefix(prefixed), plain);
  }
}

}  // namespace
}  // namespace opsmith::windows
