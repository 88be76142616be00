#include "runtime/device.hpp"

#include <gtest/gtest.h>

#include "error_message.hpp"

namespace opsmith::runtime {
namespace {

TEST(Device, ReadsTorchsNames) {
  EXPECT_EQ(device_name(parse_device("cpu")), "cpu");
  EXPECT_EQ(device_name(parse_device("cuda")), "cuda:0");
  EXPECT_EQ(device_name(parse_device("cuda:12")), "cuda:12");
}

TEST(Device, RefusesOtherNames) {
  for (const char* name : {"", "mps", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"}) {
    EXPECT_TRUE(fails_saying("must be cpu, cuda or cuda:N", [&] { parse_device(name); })) << name;
  }
}

}  // namespace
}  // namespace opsmith::runtime
