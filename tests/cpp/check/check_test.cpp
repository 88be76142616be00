// Checks, run by the real program in a child process.
#include "cli/check.hpp"

#include "build/entry.hpp"
#include "check/element.hpp"
#include "check/verdict.hpp"
#include "set_variable.hpp"
#include "support.hpp"

namespace opsmith::check {
namespace {

using namespace std::chrono_literals;

std::string copy_call(const std::string& type, const std::string& values, const std::string& expected,
                      const std::string& fault = "", const std::string& tolerance = "0") {
  const std::string tensor = R"({"shape": [2], "type": ")" + type + "\", ";
  return R"({"function": "copy", "tolerance": )" + tolerance + R"(, "arguments": {"fault": ")" + fault + R"(", "x": )" +
         tensor + R"("values": )" + values + R"(}, "out": )" + tensor + R"("expect": )" + expected + "}}}";
}

std::string faulty_call(const std::string& fault) { return copy_call("float32", "[1, 2]", "[1, 2]", fault); }

class Check : public testing::Test {
 protected:
#ifdef _WIN32
  // Of the places for the driver, this is the one outside the system's folder.
  void SetUp() override {
    tree_.write("NVIDIA Corporation/NVSMI/nvcuda.dll", read_file(path_from_utf8(FAKE_DRIVER_FOLDER) / "nvcuda.dll"));
    set_variable("ProgramW6432", to_utf8(tree_ / ""));
  }
#else
  void SetUp() override { set_variable("LD_LIBRARY_PATH", FAKE_DRIVER_FOLDER); }
#endif

  void use(Backend backend, const std::string& library) {
    backend_ = backend;
    library_ = library;
  }

  void use_gpu_code(const std::string& architectures) {
    Toolchain toolchain;
    toolchain.toolkit.version = 13000;
    toolchain.architectures = parse_architectures(architectures);
    write_entry(tree_ / "entry", FAULTY_CUDA_OP, "faulty", Backend::kCuda, toolchain);
    use(Backend::kCuda, to_utf8(read_entry(tree_ / "entry")->library));
  }

  std::string verdict(const std::string& calls, std::chrono::milliseconds timeout = 60s) const {
    if (!calls.empty()) tree_.write("op/check.json", R"({"format": 1, "calls": [)" + calls + "]}");
    return verdict_of({PROGRAM, cli::kCheckCommand, to_utf8(tree_ / "op"), name_of(backend_), library_}, timeout);
  }

 private:
  Tree tree_;
  Backend backend_ = Backend::kCpu;
  std::string library_ = EXERCISER_OP;
};

class CheckOn : public Check, public testing::WithParamInterface<Backend> {
 protected:
  void SetUp() override {
    Check::SetUp();
    GetParam() == Backend::kCpu ? use(Backend::kCpu, FAULTY_CPU_OP) : use_gpu_code("7.5");
  }
};

INSTANTIATE_TEST_SUITE_P(, CheckOn, testing::Values(Backend::kCpu, Backend::kCuda),
                         [](const auto& test) { return name_of(test.param); });

TEST_P(CheckOn, PassesARightOpAndFailsAWrongValueInEveryType) {
  for (const ElementType& type : kElementTypes) {
    EXPECT_EQ(verdict(copy_call(type.name, "[1, 0]", "[1, 0]")), "") << type.name;
    EXPECT_TRUE(verdict(copy_call(type.name, "[1, 0]", "1")).ends_with(" 0, but should be 1")) << type.name;
  }
  EXPECT_EQ(verdict(copy_call("int8", "[1, -3]", "[1, 3]")), "call 1 (copy): element 1 of out is -3, but should be 3");
}

TEST_P(CheckOn, FailsAnUnwrittenOutputEvenWhereZeroIsExpected) {
  for (const ElementType& type : kElementTypes) {
    EXPECT_EQ(
        verdict(copy_call(type.name, "0", "0", "skip_last", "100")),
        "call 1 (copy): element 1 of out is still " + std::string(type.is_float() ? "nan" : "1") + ", but should be 0");
  }
}

TEST_P(CheckOn, FailsANanUnlessItIsExpected) {
  EXPECT_EQ(verdict(faulty_call("nan")), "call 1 (copy): element 0 of out is nan, but should be 1");
  EXPECT_EQ(verdict(copy_call("float16", R"(["nan", "-inf"])", R"(["nan", "-inf"])")), "");
}

TEST_P(CheckOn, AllowsTheToleranceAndNoMore) {
  EXPECT_EQ(verdict(copy_call("float32", "[0.005, 1005]", "[0, 1000]", "", "0.01")), "");
  EXPECT_EQ(verdict(copy_call("float32", "[0, 1011]", "[0, 1000]", "", "0.01")),
            "call 1 (copy): element 1 of out is 1011, but should be 1000");
}

TEST_P(CheckOn, SumsUpWhatEndsTheProcess) {
  EXPECT_EQ(verdict(faulty_call("crash")), "crashed with a segmentation fault");
  EXPECT_EQ(verdict(faulty_call("exit")), "the op ended the process with status 0");
  EXPECT_EQ(verdict(faulty_call("hang"), 200ms), "did not finish in 0.2 s");
}

TEST_P(CheckOn, PutsARefusalOnOneHarmlessLine) {
  const std::string line = verdict(faulty_call("") + "," + faulty_call("refuse"));
  EXPECT_TRUE(line.starts_with("call 2 (copy): first line; fix: second ")) << line;
  EXPECT_EQ(line.find_first_of("\n\x1b"), std::string::npos);
}

TEST_P(CheckOn, SkipsACallForTheOtherBackEnd) {
  EXPECT_EQ(verdict(R"({"function": "device_index", "arguments": {}, "backend": "cuda", "returns": 7})"),
            GetParam() == Backend::kCpu ? "" : "call 1 (device_index): returned 0, but should return 7");
}

TEST_P(CheckOn, TakesAnEmptyTensor) {
  EXPECT_EQ(verdict(R"({"function": "copy", "arguments": {"fault": "", "x": {"type": "int8", "shape": [3, 0]},
                        "out": {"type": "int8", "shape": [3, 0], "expect": []}}})"),
            "");
}

TEST_F(Check, ReportsAKernelsFault) {
  use_gpu_code("7.5");
  EXPECT_EQ(verdict(faulty_call("kernel")),
            "call 1 (copy): failed on the GPU: an illegal memory access was encountered");
}

TEST_F(Check, UsesTheFirstGpuThatTheCodeFits) {
  use_gpu_code("9.0");
  EXPECT_EQ(verdict(R"({"function": "device_index", "arguments": {}, "returns": 1})"), "");
}

TEST_F(Check, SaysWhenTheCodeFitsNoGpu) {
  use_gpu_code("8.6");
  EXPECT_EQ(verdict(""),
            "the library holds sm_86 from CUDA 13.0, which does not run on sm_75 (Fake), sm_90 (Fake) "
            "under this driver");
}

TEST_F(Check, OnlyLoadsAnOpWithoutOne) {
  EXPECT_EQ(verdict(""), "");
  use(Backend::kCpu, __FILE__);
  EXPECT_TRUE(verdict("").starts_with("cannot load a library")) << verdict("");
}

TEST_F(Check, CarriesListsHandlesAndTensorsFromCallToCall) {
  const std::string calls = R"(
    {"function": "make_reader", "name": "reader", "arguments": {
      "sources": [{"type": "float32", "shape": [1], "name": "source"}], "farewell": {"type": "float32", "shape": [1]}}},
    {"function": "fill_each", "returns": 1,
     "arguments": {"targets": [null, {"use": "source", "expect": 2.5}], "values": [1, 2.5]}},
    {"function": "read_all", "arguments": {"readers": [{"use": "reader"}, {"use": "reader"}]}, "returns": )";
  EXPECT_EQ(verdict(calls + "5}"), "");
  EXPECT_EQ(verdict(calls + "4.5}"), "call 3 (read_all): returned 5, but should return 4.5");
}

TEST_F(Check, HoldsArgumentsAgainstTheSignature) {
  const auto negate = [&](const std::string& arguments) {
    return verdict(R"({"function": "negate", "returns": false, "arguments": )" + arguments + "}");
  };
  const std::string signature = "; the signature is (bool flag) -> bool";
  EXPECT_EQ(negate(R"({"flag": true})"), "");
  EXPECT_EQ(negate("{}"), "call 1 (negate): flag is missing" + signature);
  EXPECT_EQ(negate(R"({"flog": true})"), "call 1 (negate): there is no argument named flog" + signature);
  EXPECT_EQ(negate(R"({"flag": [1]})"), "call 1 (negate): flag must be a bool, but is a list" + signature);
}

}  // namespace
}  // namespace opsmith::check
