#include "resolve/deepspeed_names.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

using Names = std::vector<std::string>;

OpSelection with(const std::map<std::string, std::string>& switches) {
  return select_ops({"fp_quantizer", "optimizer", "quantizer"}, switches);
}

TEST(BuildSwitches, NoneMeansEveryOp) {
  const OpSelection selection = with({{"DS_BUILD_STRING", "+mine"}, {"DS_BUILD_OPS", ""}});
  EXPECT_EQ(selection.ops, (Names{"fp_quantizer", "optimizer", "quantizer"}));
  EXPECT_EQ(selection.notes, Names{});
}

TEST(BuildSwitches, ASpecificOneWins) {
  EXPECT_EQ(with({{"DS_BUILD_OPS", "0"}}).ops, Names{});
  EXPECT_EQ(with({{"DS_BUILD_OPS", "0"}, {"DS_BUILD_QUANTIZER", "1"}}).ops, Names{"quantizer"});
  EXPECT_EQ(with({{"DS_BUILD_OPS", "1"}, {"DS_BUILD_CPU_LION", "0"}}).ops, (Names{"fp_quantizer", "quantizer"}));
  EXPECT_EQ(with({{"DS_BUILD_OPS", "1"}, {"DS_BUILD_QUANTIZER", "1"}}).ops.size(), 3U);
}

TEST(BuildSwitches, AloneTheyPickOrLeaveOut) {
  EXPECT_EQ(with({{"DS_BUILD_FP_QUANTIZER", "1"}}).ops, Names{"fp_quantizer"});
  EXPECT_EQ(with({{"DS_BUILD_OPTIMIZER", "0"}}).ops, (Names{"fp_quantizer", "quantizer"}));
}

TEST(BuildSwitches, AnyNameOfTheOptimizerAsksForIt) {
  EXPECT_EQ(with({{"DS_BUILD_CPU_ADAM", "1"}, {"DS_BUILD_FUSED_ADAM", "0"}}).ops, Names{"optimizer"});
  EXPECT_EQ(with({{"DS_BUILD_CPU_ADAM", "0"}, {"DS_BUILD_FUSED_ADAM", "1"}}).ops, Names{"optimizer"});
}

TEST(BuildSwitches, AioAsksForAsyncIo) {
  EXPECT_EQ(select_ops({"async_io", "optimizer"}, {{"DS_BUILD_AIO", "1"}}).ops, Names{"async_io"});
}

TEST(BuildSwitches, FastGensOpsAreTheInferenceOp) {
  for (const char* name : {"inference_core_ops", "ragged_device_ops", "ragged_ops", "cutlass_ops"})
    EXPECT_EQ(own_op_name(name), "transformer_inference");
  EXPECT_EQ(select_ops({"optimizer", "transformer_inference"}, {{"DS_BUILD_CUTLASS_OPS", "1"}}).ops,
            Names{"transformer_inference"});
}

TEST(BuildSwitches, FastGensOnlyAddTheInferenceOp) {
  const Names both{"optimizer", "transformer_inference"};
  for (const char* name :
       {"DS_BUILD_INFERENCE_CORE_OPS", "DS_BUILD_RAGGED_DEVICE_OPS", "DS_BUILD_RAGGED_OPS", "DS_BUILD_CUTLASS_OPS"}) {
    EXPECT_EQ(select_ops(both, {{name, "0"}}).ops, both);
    EXPECT_EQ(select_ops(both, {{name, "0"}, {"DS_BUILD_OPS", "1"}}).ops, both);
    EXPECT_EQ(select_ops(both, {{name, "0"}, {"DS_BUILD_OPS", "0"}}).ops, Names{});
    EXPECT_EQ(select_ops(both, {{name, "1"}, {"DS_BUILD_OPS", "0"}}).ops, Names{"transformer_inference"});
    EXPECT_EQ(select_ops(both, {{name, "1"}, {"DS_BUILD_TRANSFORMER_INFERENCE", "0"}}).ops, Names{});
  }
}

TEST(BuildSwitches, NotesSayWhatIsNotBuilt) {
  EXPECT_EQ(with({{"DS_BUILD_CPU_ADAM", "1"}, {"DS_BUILD_GDS", "1"}}).notes,
            (Names{"DS_BUILD_GDS is for gds, which opsmith does not have",
                   "the DS_BUILD_ variables leave out fp_quantizer, quantizer"}));
}

TEST(BuildSwitches, AWrongValueIsNamed) {
  EXPECT_TRUE(fails_saying("DS_BUILD_OPS is \"yes\", but must be 0 or 1", [] { with({{"DS_BUILD_OPS", "yes"}}); }));
}

}  // namespace
}  // namespace opsmith
