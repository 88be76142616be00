#include "base/text.hpp"
#include "os/lock.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

TEST(Text, SplitDropsEmptyPieces) {
  EXPECT_EQ(split(";a;;b c;", "; "), (std::vector<std::string>{"a", "b", "c"}));
  EXPECT_TRUE(split("", ";").empty());
}

TEST(Text, CountsAreDigitsOnly) {
  EXPECT_EQ(parse_count("42"), 42);
  for (const char* text : {"", "-1", "+1", "1x", " 1", "99999999999"}) EXPECT_FALSE(parse_count(text)) << text;
}

TEST(Text, ControlCharactersAreSpelledOut) {
  EXPECT_EQ(printable("a\x1b[2J\r\xc2\x9b"), "a\\x1b[2J\\x0d\\x9b");
  EXPECT_EQ(printable("caf\xc3\xa9\xc2\xb5\n\t"), "caf\xc3\xa9\xc2\xb5\n\t");
}

TEST(Files, ReadWhatWasWritten) {
  const Tree tree;
  const std::string content = std::string(100000, 'x') + '\0' + "end";
  write_file(tree / "file", content, Durability::kOnDisk);
  EXPECT_EQ(read_file(tree / "file"), content);
}

TEST(FileLock, HasOneOwnerAtATime) {
  const Tree tree;
  FileLock second(tree / "lock");
  {
    FileLock first(tree / "lock");
    EXPECT_EQ(first.try_take(), FileLock::Attempt::kTaken);
    EXPECT_EQ(second.try_take(), FileLock::Attempt::kBusy);
  }
  EXPECT_EQ(second.try_take(), FileLock::Attempt::kTaken);
}

}  // namespace
}  // namespace opsmith
