#include "build/plan.hpp"

#include "base/text.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

Plan plan_for(Backend backend, const std::string& processor, bool has_static_runtime = true) {
  Manifest op{"x", "/my $(op)", {}};
  op.backends[Backend::kCpu].sources = {"op.cpp"};
  op.backends[Backend::kCpu].simd_sources = {"k.cpp"};
  op.backends[Backend::kCuda].sources = {"$(k).cu"};
  op.backends[Backend::kCuda].defines = {"TEXT=\"$(id)\""};
  const Toolchain toolchain{.compiler = {.command = {"g++"}, .has_static_runtime = has_static_runtime},
                            .toolkit = {.nvcc = "nvcc", .static_runtime = "/libcudart_static.a"},
                            .architectures = parse_architectures("compute_75;9.0a")};
  return make_plan(make_blueprint({"/include", "/ops", "", ""}, op, backend, {"linux", processor}), toolchain, "/s");
}

std::string labels(const Plan& plan) {
  std::string text;
  for (const Step& step : plan.compiles) text += step.label + ";";
  return text;
}

bool has(const Step& step, const std::string& words) {
  return join(step.command, " ").find(words) != std::string::npos;
}

TEST(Plan, LinksPortableCodeFirst) {
  const Plan plan = plan_for(Backend::kCpu, "x86_64");
  EXPECT_EQ(labels(plan), "op.cpp;k.cpp for baseline;k.cpp for avx2;k.cpp for avx512;");
  for (size_t index = 0; index < plan.compiles.size(); ++index) {
    EXPECT_EQ(plan.link.command[1 + index], plan.compiles[index].command.back());
  }
  EXPECT_EQ(labels(plan_for(Backend::kCpu, "aarch64")), "op.cpp;k.cpp for baseline;k.cpp for neon;");
}

TEST(Plan, GivesEachInstructionSetItsOwnFlags) {
  const Plan plan = plan_for(Backend::kCpu, "x86_64");
  EXPECT_FALSE(has(plan.compiles[1], " -m"));
  EXPECT_EQ(std::filesystem::path(join(plan.compiles[2].command, " ")).generic_string(),
            "g++ -std=c++20 -O3 -fPIC -fno-math-errno -fvisibility=hidden -mavx2 -mfma -mf16c -I/my $(op) -I/include "
            "-I/ops -DOPSMITH_ISA=avx2 -DOPSMITH_SIMD_AVX2 -c /my $(op)/k.cpp -MD -MF /s/opsmith_unit_2.d -o "
            "/s/opsmith_unit_2.o");
  EXPECT_TRUE(has(plan.compiles[3], "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl"));
}

TEST(Plan, LinksTheRuntimeStaticallyOnlyWhereItCan) {
  EXPECT_TRUE(has(plan_for(Backend::kCpu, "x86_64", true).link, "-static-libstdc++"));
  EXPECT_FALSE(has(plan_for(Backend::kCpu, "x86_64", false).link, "-static"));
}

TEST(Plan, ShowsNvccNoTextOfTheUser) {
  const Plan plan = plan_for(Backend::kCuda, "x86_64");
  EXPECT_FALSE(has(plan.compiles[0], "$"));
  EXPECT_TRUE(has(plan.compiles[0], "arch=compute_75,code=compute_75 -gencode=arch=compute_90a,code=sm_90a"));
  EXPECT_TRUE(has(plan.link, "/libcudart_static.a"));
}

TEST(Plan, AFeatureCapCompilesOlderCodeForTheSameGpus) {
  const Toolchain toolchain{.architectures = parse_architectures("7.5;9.0;12.0+PTX")};
  EXPECT_EQ(join(gencode_arguments(toolchain, 86), " "),
            "-gencode=arch=compute_75,code=sm_75 -gencode=arch=compute_86,code=compute_86 "
            "-gencode=arch=compute_86,code=sm_90 -gencode=arch=compute_86,code=sm_120");
}

}  // namespace
}  // namespace opsmith
