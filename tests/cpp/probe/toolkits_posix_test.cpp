#include "probe/fake_machine.hpp"
#include "probe/tools.hpp"

namespace opsmith {
namespace {

using Names = std::vector<std::string>;

// The lines of NVIDIA's header that matter, with those that could be mistaken for them.
constexpr const char* kHostConfig = R"(#if __GNUC__ > 13
#error -- unsupported GNU version! gcc versions later than 13 are not supported!
#if (__clang_major__ >= 12) || (__clang_major__ < 3)
#error -- unsupported HOS clang version!
#if (__clang_major__ >= 18) || (__clang_major__ < 3)
#error -- unsupported clang version! clang version must be less than 18
)";

class Toolkits : public FakeMachine {
 protected:
  void nvcc(const std::string& root, const std::string& release, const std::string& dry_run) const {
    script(root + "/bin/nvcc", "case $1 in --version) echo 'Cuda compilation tools, release " + release + ", V" +
                                   release + ".1';; --list-gpu-code) printf 'sm_90\\nsm_120\\nsm_75\\n';; *) " +
                                   dry_run + ";; esac");
  }

  void parts(const std::string& root, const std::string& top) const {
    for (const char* part : {"/bin/ptxas", "/nvvm/bin/cicc"}) write(root + part);
    for (const char* part : {"/include/cuda_runtime.h", "/lib/libcudart_static.a"}) write(top + part);
    write(top + "/include/crt/host_config.h", kHostConfig);
  }

  void toolkit(const std::string& root, const std::string& release, const std::string& target = "") const {
    const std::string top = at(root + target);
    nvcc(root, release,
         "printf '#$ %s\\n' '_HERE_=" + at(root) + "/bin' \"PATH=$PATH\" 'INCLUDES=\"-I" + top +
             "/include\"  ' 'LIBRARIES=  \"-L" + top + "/lib/stubs\" \"-L" + top + "/lib\"'");
    parts(root, root + target);
  }

  Toolkit at_home(const std::string& setting) {
    set("CUDA_HOME", setting);
    return probe_tools(Search::kCompilersAndToolkits).toolkits.at(0);
  }
};

TEST_F(Toolkits, FactsComeFromTheToolkit) {
  toolkit("my cuda", "12.8", "/elsewhere");
  for (const char* name :
       {"libcurand.so", "libcurand.so.10", "libcurand.so.10.3", "libcufft.so.11", "stubs/libcuda.so"}) {
    write("my cuda/elsewhere/lib/" + std::string(name));
  }
  const Toolkit found = at_home(at("my cuda"));
  EXPECT_EQ(found.problem, "");
  EXPECT_EQ(found.variable, "CUDA_HOME");
  EXPECT_EQ(found.kind, "installer");
  EXPECT_EQ(found.version, 12080);
  EXPECT_EQ(found.capabilities, (std::vector{75, 90, 120}));
  EXPECT_EQ(found.max_gcc, 13);
  EXPECT_EQ(found.max_clang, 17);
  EXPECT_EQ(found.static_runtime, at("my cuda/elsewhere/lib/libcudart_static.a"));
  EXPECT_EQ(found.libraries, (decltype(found.libraries){{"cufft", at("my cuda/elsewhere/lib/libcufft.so.11")},
                                                        {"curand", at("my cuda/elsewhere/lib/libcurand.so.10")}}));
}

TEST_F(Toolkits, AVariableMayNameTheBinFolderOrNvcc) {
  toolkit("cuda", "12.4");
  for (const char* setting : {"cuda/", "cuda/bin", "cuda/bin/nvcc"}) {
    EXPECT_EQ(at_home(at(setting)).nvcc, at("cuda/bin/nvcc")) << setting;
  }
}

TEST_F(Toolkits, AWrongVariableStaysInTheListWithItsFault) {
  write("runtime/include/cuda_runtime.h");
  script("mute/bin/nvcc", "");
  script("broken/bin/nvcc", "echo 'no libc'; exit 127");
  EXPECT_EQ(at_home(at("absent")).problem, "there is no such folder");
  EXPECT_EQ(at_home(":" + at("runtime")).problem, "it is a list, but must be one folder");
  EXPECT_EQ(at_home(at("runtime")).problem, "there is no " + at("runtime/bin/nvcc") + ": it has CUDA's runtime only");
  EXPECT_EQ(at_home(at("mute")).problem, "nvcc --version names no release");
  EXPECT_EQ(at_home(at("broken")).problem, "nvcc failed with status 127: no libc");
}

TEST_F(Toolkits, AMissingPartIsNamedEvenIfPathHasAnother) {
  write("bin/ptxas");
  for (const std::string part : {"nvvm/bin/cicc", "bin/ptxas", "include/cuda_runtime.h", "include/crt/host_config.h"}) {
    toolkit("cuda", "13.0");
    std::filesystem::remove(at("cuda/" + part));
    const std::string problem = at_home(at("cuda")).problem;
    ASSERT_TRUE(problem.starts_with("it has no ")) << part;
    EXPECT_TRUE(part.ends_with(problem.substr(10))) << problem;
  }
}

TEST_F(Toolkits, WrappersAndLinksLeadToOneToolkit) {
  toolkit("cuda", "12.6");
  script("bin/nvcc", "exec " + at("cuda/bin/nvcc") + " \"$@\"");
  link("links/nvcc", "cuda/bin/nvcc");
  set("PATH", at("bin:") + at("links:") + at("cuda/bin"));
  const std::vector<Toolkit> found = probe_tools(Search::kCompilersAndToolkits).toolkits;
  EXPECT_EQ(origins(found), Names{"bin/nvcc"});
  EXPECT_EQ(found.at(0).nvcc, at("cuda/bin/nvcc"));
}

TEST_F(Toolkits, PathKeepsItsOrderAndTheEnvironmentsOwnGoNewestFirst) {
  toolkit("named", "12.1");
  toolkit("old", "12.0");
  toolkit("new", "13.1");
  toolkit("conda/", "12.4");
  write("conda/conda-meta/history");
  write("conda/lib/python3.12/site-packages/nvidia/cu13/lib/libcudart.so.13");
  write("conda/lib/python3.12/site-packages/nvidia/cuda_nvcc/bin/ptxas");
  toolkit("venv/lib/python3.11/site-packages/nvidia/cu13", "13.2");
  set("CUDA_PATH", at("named"));
  set("PATH", at("old/bin:") + at("new/bin"));
  set("VIRTUAL_ENV", at("venv"));
  const auto found = probe_tools(Search::kCompilersAndToolkits, {at("conda/lib/python3.12/site-packages")}).toolkits;
  ASSERT_EQ(origins(found), (Names{"CUDA_PATH=named", "old/bin/nvcc", "new/bin/nvcc",
                                   "venv/lib/python3.11/site-packages/nvidia/cu13/bin/nvcc", "conda/bin/nvcc"}));
  EXPECT_EQ(found[3].kind, "pypi");
  EXPECT_EQ(found[4].kind, "conda");
}

TEST_F(Toolkits, WheelsMustShareAMinorVersion) {
  toolkit("site/nvidia/cu13", "13.1");
  write("site/nvidia_cuda_crt-13.1.80.dist-info/METADATA");
  write("site/nvidia_cuda_cccl-13.0.5.0.6.dist-info/METADATA");
  EXPECT_EQ(at_home(at("site/nvidia/cu13")).problem, "");
  write("site/nvidia_nvvm-13.10.2.dist-info/METADATA");
  EXPECT_EQ(at_home(at("site/nvidia/cu13")).problem,
            "its wheels are of mixed versions: nvcc 13.1 with nvidia-nvvm 13.10.2");
}

TEST_F(Toolkits, DebiansIsSpreadOverUsrAndNeedsNoDryRun) {
  nvcc("usr/lib/nvidia-cuda-toolkit", "12.4", "echo 'gcc: No such file or directory'; exit 1");
  script("usr/bin/nvcc", "exec " + at("usr/lib/nvidia-cuda-toolkit/bin/nvcc") + " \"$@\"");
  parts("usr", "usr");
  write("usr/lib/nvidia-cuda-toolkit/bin/cicc");
  write("usr/lib/libcurand.so.10");
  write("usr/lib/libcurl.so.4");
  const Toolkit found = at_home(at("usr"));
  EXPECT_EQ(found.problem, "");
  EXPECT_EQ(found.kind, "debian");
  EXPECT_EQ(found.max_gcc, 13);
  EXPECT_EQ(found.libraries, (decltype(found.libraries){{"curand", at("usr/lib/libcurand.so.10")}}));
}

}  // namespace
}  // namespace opsmith
