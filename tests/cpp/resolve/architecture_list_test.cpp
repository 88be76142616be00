#include "resolve/architecture_list.hpp"

#include <algorithm>
#include <random>
#include <set>

#include "resolve/machines.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

std::string read(const std::string& text) { return spelled(parse_architecture_list(text).listed); }

TEST(ArchitectureList, ReadsNumbersAsPeopleTypeThem) {
  for (const char* text :
       {"8.6;9.0", "9.0 8.6", "8.6,9.0", "86 90", "\"8.6;9.0\"", "'8.6;9.0;'", "SM_86, sm90", "[8.6, 9.0]",
        "86-real;90-real", "\u201c8.6\u00a09.0\u201d", "8.6\\;9.0\r\n", "8.6;86;9.0"}) {
    EXPECT_EQ(read(text), "sm_86 sm_90") << text;
  }
  for (const char* text : {"7.5+PTX", "7.5+ptx", "7.5 +PTX", "7.5 + PTX", "sm_75;compute_75", "75-real;75-virtual"}) {
    EXPECT_EQ(read(text), "sm_75 compute_75") << text;
  }
  EXPECT_EQ(read("9.0a sm_90a 12.0 10.0f"), "sm_90a sm_100f sm_120");
}

TEST(ArchitectureList, ReadsNamesAsTorchDoes) {
  EXPECT_EQ(read("Ampere"), "sm_80 sm_86 compute_86");
  EXPECT_EQ(read("turing;Ampere+Tegra;HOPPER+PTX"), "sm_75 compute_75 sm_87 sm_90 compute_90");
  EXPECT_TRUE(parse_architecture_list("'native'").native);
  EXPECT_TRUE(parse_architecture_list("All;").all);
  EXPECT_TRUE(parse_architecture_list(" \"\";").empty());
}

TEST(ArchitectureList, NamesTheItemThatItCannotRead) {
  for (const std::string item : {"9", "12", "9.", "9.10", "sm_", "9.0b", "-90", "9.0+SASS", "$(id)", "Amper", "9.0+"}) {
    EXPECT_TRUE(fails_saying('"' + item + '"', [&] { parse_architecture_list("7.5;" + item); }));
  }
}

class Dice {
 public:
  int from(int low, int high) { return std::uniform_int_distribution(low, high)(generator_); }

  std::string of(const std::vector<std::string>& choices) {
    return choices[static_cast<size_t>(from(0, static_cast<int>(choices.size()) - 1))];
  }

 private:
  std::mt19937 generator_{20261225};  // NOLINT(bugprone-random-generator-seed): a test must repeat
};

TEST(ArchitectureList, MeansTheSameHoweverItIsSpelt) {
  Dice dice;
  for (int round = 0; round < 2000; ++round) {
    std::set<std::string> expected;
    std::string text = dice.of({"", "\"", "'", " "});
    for (int item = dice.from(1, 5); item > 0; --item) {
      const std::string major = std::to_string(dice.from(3, 29));
      const std::string rest = std::to_string(dice.from(0, 9)) + dice.of({"", "", "a", "f"});
      const std::string ptx = dice.of({"", "+PTX", "+ptx"});
      text += dice.of({major + "." + rest, major + rest, "sm_" + major + rest}) + ptx;
      text += dice.of({";", ",", " ", "; ", "\t", "\" \""});
      expected.insert("sm_" + major + rest);
      if (!ptx.empty()) expected.insert("compute_" + major + rest);
    }
    const std::vector<std::string> names = names_of(parse_architecture_list(text).listed);
    ASSERT_EQ(std::multiset(names.begin(), names.end()), std::multiset(expected.begin(), expected.end())) << text;
  }
}

TEST(ArchitectureList, ReadsBackWhatItMadeOfAnyText) {
  Dice dice;
  int readable = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string text;
    for (int piece = dice.from(0, 6); piece > 0; --piece) {
      text +=
          dice.of({"8", "6", "90", ".", "a", "f", "+", "PTX", "sm_", "compute_", ";", " ", "\xe2\x80", "99999999999"});
    }
    std::string names;
    try {
      names = read(text);
    } catch (const Error&) {
      continue;
    }
    readable += names.empty() ? 0 : 1;
    ASSERT_EQ(read(names), names) << text;
  }
  EXPECT_GT(readable, 50);
}

TEST(Version, ReadsWhatToolsPrint) {
  EXPECT_EQ(parse_version("580.65.06"), (Version{580, 65, 6}));
  EXPECT_EQ(parse_version("V12.8.93"), (Version{12, 8, 93}));
  EXPECT_EQ(parse_version("2.11.0a0+cu130"), (Version{2, 11, 0}));
  EXPECT_EQ(parse_version("13"), (Version{13, 0, 0}));
  EXPECT_EQ(parse_version("13.x"), (Version{13, 0, 0}));
  for (const char* text : {"", "v", ".5", "-1.0", "cuda", "99999999999.1", "1.99999999999"}) {
    EXPECT_EQ(parse_version(text), std::nullopt) << text;
  }
}

TEST(Version, OrdersByNumberWhateverFollows) {
  Dice dice;
  const auto draw = [&] { return std::vector{dice.from(0, 12), dice.from(0, 12), dice.from(0, 120)}; };
  const auto spell = [&](const std::vector<int>& parts) {
    return dice.of({"", "v", "V"}) + std::to_string(parts[0]) + "." + std::to_string(parts[1]) + dice.of({".", ".0"}) +
           std::to_string(parts[2]) + dice.of({"", "+cu128", ".dev2026", "rc1", "-14+deb12u1", " (x.y)"});
  };
  for (int round = 0; round < 2000; ++round) {
    const std::vector<int> one = draw();
    const std::vector<int> other = draw();
    ASSERT_EQ(parse_version(spell(one)), (Version{one[0], one[1], one[2]}));
    ASSERT_EQ(parse_version(spell(one)) < parse_version(spell(other)), one < other);
  }
}

}  // namespace
}  // namespace opsmith
