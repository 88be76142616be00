#include "runtime/signature.hpp"

#include <gtest/gtest.h>

#include "error_message.hpp"

namespace opsmith::runtime {
namespace {

TEST(Signature, ReadsTypesAndTheirMarks) {
  const Signature parsed = parse_signature("(Tensor!?[] a, Handle b, bool c, int[] d, float e, str f_2) -> Handle");
  const std::vector<Parameter> expected = {
      {.name = "a", .kind = OPSMITH_TENSOR, .written = true, .optional = true, .list = true},
      {.name = "b", .kind = OPSMITH_HANDLE},
      {.name = "c", .kind = OPSMITH_BOOL},
      {.name = "d", .kind = OPSMITH_INT, .list = true},
      {.name = "e", .kind = OPSMITH_FLOAT},
      {.name = "f_2", .kind = OPSMITH_STRING}};
  EXPECT_EQ(parsed.parameters, expected);
  EXPECT_EQ(parsed.result, OPSMITH_HANDLE);
}

TEST(Signature, MayBeEmpty) {
  EXPECT_TRUE(parse_signature("()").parameters.empty());
  EXPECT_EQ(parse_signature("()").result, OPSMITH_NONE);
}

TEST(Signature, PointsAtTheMistake) {
  const auto fails = [](const char* text, const char* words) {
    return fails_saying(words, [&] { parse_signature(text); });
  };
  EXPECT_TRUE(fails("", "needs '(' at its end"));
  EXPECT_TRUE(fails("(double x)", "float or str) at 'double x)'"));
  EXPECT_TRUE(fails("(int! x)", "needs a name at '! x)'"));
  EXPECT_TRUE(fails("(Tensor?! x)", "needs a name at '! x)'"));
  EXPECT_TRUE(fails("(int x, int x)", "not yet taken at 'x)'"));
  EXPECT_TRUE(fails("(int x,)", "needs a type"));
  EXPECT_TRUE(fails("(int x", "needs ')' at its end"));
  EXPECT_TRUE(fails("() -> Tensor", "needs a result type"));
  EXPECT_TRUE(fails("() int", "needs '->' or the end"));
}

}  // namespace
}  // namespace opsmith::runtime
