#include "os/json_file.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

using namespace std::string_literals;

std::string read(const std::string& bytes) {
  const Tree tree;
  tree.write("a.json", bytes);
  return read_json_file(tree / "a.json").dump();
}

testing::AssertionResult is_refused(const std::string& bytes, const std::string& words) {
  return fails_saying(words, [&] { read(bytes); });
}

std::string bytes_of(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(JsonFile, EveryWayOfSavingReadsTheSame) {
  const std::string clean = R"({"z":"é€😀//","a":1})";
  EXPECT_EQ(read("\xef\xbb\xbf" + clean), clean);
  EXPECT_EQ(read("// caf\xe9\r\n{\"z\": \"é€😀//\", /* b */\r\n\"a\": 1} // c\r"), clean);
  const std::u16string wide = u"// é\r\n{\"z\": \"é€😀//\",\r\n\"a\": 1}";
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(read(bytes_of(wide, big_endian)), clean);
    EXPECT_EQ(read(bytes_of(u"\ufeff" + wide, big_endian)), clean);
  }
}

TEST(JsonFile, MistakesNameTheFileAndTheLine) {
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    EXPECT_TRUE(is_refused("{" + end + "\"a\": 1" + end + "\"b\": 2}", "a.json: parse error at line 3"));
  }
  EXPECT_TRUE(is_refused("[1,]", "remove the comma"));
  EXPECT_TRUE(is_refused("[\"caf\xe9\"]", "save the file as UTF-8"));
  EXPECT_TRUE(is_refused("{}\n\0{}"s, "a.json: line 2 holds a zero byte"));
  EXPECT_TRUE(is_refused(bytes_of(u"{\n\xd83d}", false), "a.json: line 2 is broken UTF-16"));
  EXPECT_TRUE(is_refused(bytes_of(u"{}", true) + " ", "broken UTF-16"));
  EXPECT_TRUE(is_refused("", "a.json: parse error at line 1"));
}

TEST(JsonFile, AKeyGivenTwiceIsNamed) {
  EXPECT_TRUE(is_refused(R"({"cpu": {"a": {"b": 1}, "b": 1, "a": 2}})", R"(a.json: "cpu.a" is given twice)"));
  EXPECT_EQ(read(R"([{"a":1},{"a":2}])"), R"([{"a":1},{"a":2}])");
}

TEST(JsonFile, LimitsAreExact) {
  const auto nested = [](size_t levels) { return std::string(levels, '[') + std::string(levels, ']'); };
  EXPECT_EQ(read(nested(64)), nested(64));
  EXPECT_TRUE(is_refused(nested(65), "more than 64 levels"));
  EXPECT_TRUE(is_refused(nested(500000), "more than 64 levels"));
  const std::string largest = "1" + std::string((1 << 20) - 1, ' ');
  EXPECT_EQ(read(largest), "1");
  EXPECT_TRUE(is_refused(largest + " ", "a.json: it is larger than 1 MiB"));
}

}  // namespace
}  // namespace opsmith
