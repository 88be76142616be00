#include "runtime/op_library.hpp"

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "error_message.hpp"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

namespace opsmith::runtime {
namespace {

OpsmithTensor vector_of(float* data, const int64_t& size, const int64_t& stride) {
  return {data, kCpu, 1, {OPSMITH_TYPE_FLOAT, 32, 1}, &size, &stride, 0};
}

OpsmithValue value_of(const OpsmithTensor& tensor) { return {OPSMITH_TENSOR, 0, {.tensor = &tensor}}; }
OpsmithValue value_of(double real) { return {OPSMITH_FLOAT, 0, {.real = real}}; }

Result call(const OpLibrary& library, const char* name, const std::vector<OpsmithValue>& arguments) {
  return library.call(*library.find(name), {}, arguments);
}

constexpr int64_t kZero = 0;
constexpr int64_t kOne = 1;
constexpr int64_t kTwo = 2;

OwnedHandle make_reader(const OpLibrary& library, float* source, float* farewell) {
  const OpsmithTensor source_tensor = vector_of(source, kOne, kOne);
  const OpsmithValue item = value_of(source_tensor);
  const OpsmithValue list = {OPSMITH_LIST, 1, {.items = &item}};
  return std::get<OwnedHandle>(call(library, "make_reader", {list, value_of(vector_of(farewell, kOne, kOne))}));
}

TEST(OpLibrary, CallsAFunction) {
  const auto library = OpLibrary::load(EXERCISER_OP, kCpu);
  std::array<float, 2> numbers = {1, 2};
  const OpsmithTensor tensor = vector_of(numbers.data(), kTwo, kOne);
  call(*library, "scale", {value_of(tensor), value_of(tensor), value_of(3.0)});
  EXPECT_EQ(numbers, (std::array<float, 2>{3, 6}));
  EXPECT_EQ(std::get<double>(call(*library, "halve", {value_of(3.0)})), 1.5);
  EXPECT_EQ(library->find("absent"), nullptr);
}

TEST(OpLibrary, RefusesOtherFiles) {
  EXPECT_TRUE(fails_saying("was built for version 2", [] { OpLibrary::load(FUTURE_OP, kCpu); }));
  EXPECT_TRUE(fails_saying("has no opsmith_table", [] { OpLibrary::load(FAKE_CUDA_DRIVER, kCpu); }));
  EXPECT_TRUE(fails_saying("absent.so", [] { OpLibrary::load("absent.so", kCpu); }));
}

TEST(OpLibrary, PassesOnTheStatusAndTheMessage) {
  const auto library = OpLibrary::load(EXERCISER_OP, kCpu);
  try {
    call(*library, "fail",
         {{OPSMITH_INT, 0, {.integer = OPSMITH_OUT_OF_MEMORY}}, {OPSMITH_STRING, 0, {.string = "full"}}});
    FAIL() << "nothing was thrown";
  } catch (const CallError& error) {
    EXPECT_EQ(error.status(), OPSMITH_OUT_OF_MEMORY);
    EXPECT_STREQ(error.what(), "full");
  }
}

TEST(OpLibrary, RefusesBadArguments) {
  const auto library = OpLibrary::load(EXERCISER_OP, kCpu);
  float number = 1;
  const OpsmithTensor expanded = vector_of(&number, kTwo, kZero);
  EXPECT_TRUE(fails_saying("out is written, but has elements that share memory",
                           [&] { call(*library, "scale", {value_of(expanded), value_of(expanded), value_of(3.0)}); }));
  EXPECT_TRUE(fails_saying("the call has 0 arguments", [&] { call(*library, "scale", {}); }));
}

TEST(OwnedHandle, OutlivesTheCallersLibrary) {
  float source = 7;
  float farewell = 0;
  {
    const OwnedHandle reader = make_reader(*OpLibrary::load(EXERCISER_OP, kCpu), &source, &farewell);
    EXPECT_EQ(farewell, 0);
  }
  EXPECT_EQ(farewell, 7);
}

TEST(OwnedHandle, SuitsOnlyTheCodeThatMadeIt) {
  float source = 7;
  float farewell = 0;
  const OwnedHandle reader = make_reader(*OpLibrary::load(EXERCISER_OP, kCpu), &source, &farewell);
  const auto same = OpLibrary::load(EXERCISER_OP, kCpu);
  EXPECT_EQ(std::get<double>(call(*same, "read_one", {reader.argument_for(*same)})), 7);
  EXPECT_TRUE(fails_saying("made by another op", [&] { reader.argument_for(*OpLibrary::load(TWIN_OP, kCpu)); }));
}

}  // namespace
}  // namespace opsmith::runtime
