#include "check/script.hpp"

#include "support.hpp"

namespace opsmith::check {
namespace {

testing::AssertionResult is_refused(const std::string& text, const std::string& words) {
  const Tree tree;
  tree.write(kScriptName, text);
  return fails_saying(words, [&] { read_script(tree / kScriptName); });
}

std::string with_argument(const std::string& argument) {
  return R"({"format": 1, "calls": [{"function": "f", "arguments": {"x": )" + argument + "}}]}";
}

TEST(Script, NamesTheFileAndTheKeyOfAMistake) {
  EXPECT_TRUE(is_refused("[]", "check.json: the file must be an object"));
  EXPECT_TRUE(is_refused(R"({"format": 2, "new": 1})", "a later format needs a later opsmith"));
  EXPECT_TRUE(is_refused(R"({"format": 1, "calls": [{}]})", R"("calls[0]" needs the key "function")"));
  EXPECT_TRUE(is_refused(with_argument(R"({"expekt": 1})"), R"("calls[0].arguments.x.expekt" is not a key)"));
  EXPECT_TRUE(is_refused(with_argument(R"({"use": "y"})"), "of an earlier tensor or call"));
  EXPECT_TRUE(is_refused(with_argument("9223372036854775808"), "fits in an int64"));
}

TEST(Script, RefusesATensorThatCannotBe) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("type": "half", "shape": [1])", "must be one of float32, float16"},
      {R"("type": "int8", "shape": [-1])", "must not be negative"},
      {R"("type": "int8", "shape": [0, 4194304, 4194304, 4194304])", "takes the check past"},
      {R"("type": "int8", "shape": [2, 2], "values": [1, 2])", "has 2 numbers, but the shape needs 4"},
      {R"("type": "int8", "shape": [2], "values": [1, 128])", R"(values[1]" does not fit in int8)"},
      {R"("type": "uint8", "shape": [], "expect": -1)", "does not fit in uint8"},
      {R"("type": "bool", "shape": [], "values": 2)", "does not fit in bool"},
      {R"("type": "int32", "shape": [], "values": 0.5)", "must be a whole number"},
      {R"("type": "float32", "shape": [], "values": "one")", "must be a number"}};
  for (const auto& [keys, words] : cases) EXPECT_TRUE(is_refused(with_argument(std::string("{") + keys + "}"), words));
}

TEST(Script, RefusesACheckThatExpectsNothing) {
  EXPECT_TRUE(is_refused(with_argument("1"), R"(needs an "expect" or a "returns")"));
}

}  // namespace
}  // namespace opsmith::check
