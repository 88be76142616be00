#include "bundled_op.hpp"
#include "os/environment.hpp"
#include "runtime/isa.hpp"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace opsmith::kernels {
namespace {

// Whoever starts the test knows the processor, and says so in KERNELS_BEST_ISA.
TEST(InstructionSets, AreThoseOfTheProcessor) {
  EXPECT_EQ(name_of_isa(runtime::detect_isa()), environment_variable("KERNELS_BEST_ISA"));
}

// A one that shares a lane with a large number is lost before that number is taken away again.
TEST_P(Kernels, ProductsAreSummedInVectorsOfTheChosenWidth) {
  BundledOp op("transformer_inference", GetParam());
  constexpr int64_t kColumns = 64;
  const Array ones(Type::kFloat32, {1, kColumns}, Values(kColumns, 1));
  const auto shares_a_lane = [&](size_t column) {
    Values values(kColumns);
    values[0] = 0x1p30;
    values[column] = 1;
    values[kColumns / 2] = -0x1p30;
    const Array out(Type::kFloat32, {1, 1});
    op.call("multiply", Array(Type::kFloat32, {1, kColumns}, values), op.call("matrix", ones, nullptr), out);
    return out.values()[0] == 0;
  };
  const size_t lanes = GetParam() == OPSMITH_ISA_AVX512 ? 16 : GetParam() == OPSMITH_ISA_AVX2 ? 8 : 4;
  EXPECT_TRUE(shares_a_lane(lanes));
  EXPECT_FALSE(shares_a_lane(lanes / 2));
}

bool has_integer_dot_products(int32_t isa) {
#if defined(__aarch64__) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return false;
#endif
  return isa != OPSMITH_ISA_BASELINE;
}

// Beside 127, an input of a quarter is lost.
TEST_P(Kernels, CodedProductsRoundTheirInputsWhereThereAreIntegerDotProducts) {
  BundledOp op("transformer_inference", GetParam());
  const Array ones(Type::kUint8, {1, 2}, Values{1, 1});
  const Array scale(Type::kFloat32, {1, 1}, Values{1});
  const Array out(Type::kFloat32, {1, 1});
  op.call("multiply", Array(Type::kFloat32, {1, 2}, Values{127, 0.25}),
          op.call("quantized_matrix", "int8", ones, scale, int64_t{2}, nullptr), out);
  EXPECT_EQ(out.values()[0], has_integer_dot_products(GetParam()) ? 127 : 127.25);
}

}  // namespace
}  // namespace opsmith::kernels
