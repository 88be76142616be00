// The public C++ API, through libopsmith alone.
#include "opsmith/host.hpp"

#include <gtest/gtest.h>

#include <thread>

#include "../set_variable.hpp"
#include "fails.hpp"

namespace opsmith::host {
namespace {

Op exerciser() {
  set_variable("OPSMITH_CACHE", CACHE);
  return Op(EXERCISER);
}

TEST(Host, DescribesTheCallersMemory) {
  const Op op = exerciser();
  const auto describe = [&](const Tensor& tensor) {
    std::vector<int64_t> facts(7);
    op.call("describe", tensor, Tensor(facts.data(), {7}));
    return facts;
  };
  const std::array<uint16_t, 6> x{};
  const auto address = reinterpret_cast<intptr_t>(x.data());
  using Facts = std::vector<int64_t>;
  EXPECT_EQ(describe(Tensor(x.data(), {2, 3})), (Facts{OPSMITH_TYPE_UINT, 16, address, 2, 3, 3, 1}));
  EXPECT_EQ(describe(Tensor(x.data(), Type::kBfloat16, {2, 3}).with_strides({1, 2})),
            (Facts{OPSMITH_TYPE_BFLOAT, 16, address, 2, 3, 1, 2}));
}

TEST(Host, PassesAndReturnsEveryKindOfValue) {
  const Op op = exerciser();
  EXPECT_FALSE(op.call<bool>("negate", true));
  EXPECT_EQ(op.call<double>("halve", 3), 1.5);
  EXPECT_EQ(op.call<int64_t>("byte_count", "four"), 4);
  EXPECT_EQ(op.call<int64_t>("byte_count", std::string("seven")), 5);
  EXPECT_EQ(op.call<int64_t>("total", std::vector{1, 2, -7}), -4);
  EXPECT_FALSE(op.call<bool>("is_given", std::nullopt));
  EXPECT_GE(op.call<int64_t>("threads"), 1);

  float target = 0;
  const std::vector<std::optional<Tensor>> targets = {std::nullopt, Tensor(&target, {})};
  EXPECT_EQ(op.call<int64_t>("fill_each", targets, std::vector{1.0, 2.0}), 1);
  EXPECT_EQ(target, 2);
}

TEST(Host, DestroysAHandleWithItsLastCopyEvenAfterItsOp) {
  const float source = 7;
  float farewell = 0;
  Handle copy;
  {
    const Op op = exerciser();
    const auto reader = op.call<Handle>("make_reader", std::vector{Tensor(&source, {1})}, Tensor(&farewell, {1}));
    EXPECT_EQ(op.call<double>("read_all", std::vector{reader, reader}), 14);
    copy = reader;
  }
  EXPECT_EQ(farewell, 0);
  copy = {};
  EXPECT_EQ(farewell, 7);
}

TEST(Host, RefusesAWrongCallBeforeItWrites) {
  const Op op = exerciser();
  float number = 1;
  const Tensor x(&number, {1});
  const Tensor fixed(static_cast<const float*>(&number), {1});
  EXPECT_TRUE(refuses("scael: there is no such function on cpu; there the op has scale", [&] { op.call("scael"); }));
  EXPECT_TRUE(refuses("got 2 arguments; the signature is (Tensor x", [&] { op.call("scale", x, x); }));
  EXPECT_TRUE(refuses("factor must be a float, but is a str", [&] { op.call("scale", x, x, "2"); }));
  EXPECT_TRUE(refuses("out is written, but its memory is const", [&] { op.call("scale", x, fixed, 2); }));
  EXPECT_TRUE(refuses("x is on cuda:1, but", [&] { op.call("scale", Tensor(&number, {1}, cuda(1)), x, 2); }));
  EXPECT_TRUE(refuses("asks for an int, but", [&] { op.call<int64_t>("scale", x, x, 2); }));
  EXPECT_TRUE(refuses("reader must be a handle, but is nothing", [&] { op.call("read_one", Handle()); }));
  EXPECT_TRUE(refuses("null character", [&] { op.call("byte_count", std::string(1, '\0')); }));
  EXPECT_TRUE(refuses("fit in an int64_t", [&] { op.call("halve", UINT64_MAX); }));
  EXPECT_TRUE(refuses("must not be negative", [&] { return Tensor(&number, {-1}); }));
  EXPECT_TRUE(refuses("fit in 64 bits", [&] { return Tensor(&number, {INT64_MAX, 2}); }));
  EXPECT_TRUE(refuses("one stride for each axis", [&] { return x.with_strides({1, 1}); }));
  EXPECT_EQ(number, 1);
}

TEST(Host, ThrowsOneTypeForEveryFailure) {
  const Op op = exerciser();
  EXPECT_TRUE(fails(OPSMITH_OUT_OF_MEMORY, "fail: full", [&] { op.call("fail", 2, "full"); }));
  EXPECT_TRUE(fails(OPSMITH_FAILED, "neither a bundled op nor a folder", [] { return Op("no such op"); }));
  EXPECT_TRUE(fails(OPSMITH_FAILED, "no GPU", [] { return Op(EXERCISER, cuda(99)); }));
}

TEST(Host, ServesManyThreadsAtOnce) {
  const Op op = exerciser();
  const std::vector<float> x(1000, 1);
  std::vector<std::vector<float>> outs(4, std::vector<float>(1000));
  std::vector<std::thread> threads;
  threads.reserve(outs.size());
  for (size_t index = 0; index < outs.size(); ++index) {
    threads.emplace_back(
        [&, index] { op.call("scale", Tensor(x.data(), {1000}), Tensor(outs[index].data(), {1000}), index + 1); });
  }
  for (std::thread& thread : threads) thread.join();
  for (size_t index = 0; index < outs.size(); ++index) EXPECT_EQ(outs[index], std::vector<float>(1000, index + 1));
}

}  // namespace
}  // namespace opsmith::host
