// Toolkits, the driver and torch as Windows lays them out.
#include "probe/driver_library.hpp"
#include "probe/fake_windows.hpp"
#include "probe/torch_files.hpp"

namespace opsmith {
namespace {

using Names = std::vector<std::string>;

class WindowsCuda : public FakeWindows {
 protected:
  void toolkit(const std::string& root, const std::string& release, const std::string& lib = "/lib/x64") const {
    tool(root + "/bin/nvcc.exe", "--version|Cuda compilation tools, release " + release + "\n--list-gpu-code|sm_86\n");
    for (const char* part : {"/bin/ptxas.exe", "/nvvm/bin/cicc.exe", "/include/cuda_runtime.h"}) write(root + part);
    for (const char* name : {"/cudart_static.lib", "/curand.lib", "/zlib.lib"}) write(root + lib + name);
    write(root + "/include/crt/host_config.h",
          "#if _MSC_VER < 1910 || _MSC_VER >= 1940\r\n\r\n#error -- unsupported Microsoft Visual Studio version!\r\n"
          "#elif _MSC_VER >= 1910 && _MSC_VER < 1910\r\n");
  }

  Toolkit at_cuda_path(const std::string& setting) {
    set("CUDA_PATH", setting);
    return probe(Search::kCompilersAndToolkits).toolkits.at(0);
  }
};

TEST_F(WindowsCuda, FactsComeFromTheToolkit) {
  toolkit("my cuda", "12.1");
  const Toolkit found = at_cuda_path(at("my cuda"));
  EXPECT_EQ(found.problem, "");
  EXPECT_EQ(found.nvcc, path_at("my cuda/bin/nvcc.exe"));
  EXPECT_EQ(found.version, 12010);
  EXPECT_EQ(found.capabilities, std::vector{86});
  EXPECT_EQ(found.min_msvc, 1910);
  EXPECT_EQ(found.max_msvc, 1939);
  EXPECT_EQ(found.static_runtime, path_at("my cuda/lib/x64/cudart_static.lib"));
  EXPECT_EQ(found.libraries.at("curand"), path_at("my cuda/lib/x64/curand.lib"));
}

TEST_F(WindowsCuda, EachPlaceIsSearchedAndEachToolkitListedOnce) {
  const std::string installed = "Program Files/NVIDIA GPU Computing Toolkit/CUDA/";
  toolkit(installed + "v12.1", "12.1");
  toolkit(installed + "v12.4", "12.4");
  toolkit("elsewhere", "12.9");
  toolkit("venv/Lib/site-packages/nvidia/cu13", "13.0");
  toolkit("conda/Library", "12.8", "/lib");
  write("conda/conda-meta/history");
  write("conda/Lib/site-packages/README");
  set("CUDA_PATH", at(installed + "v12.1"));
  set("CUDA_PATH_V12_1", at(installed + "v12.1"));
  set("Cuda_Path_V12_9", at("elsewhere"));
  set("CUDA_PATH_V11_8", at("uninstalled"));
  set("VIRTUAL_ENV", at("venv"));
  const auto toolkits = probe(Search::kCompilersAndToolkits, {path_at("conda/Lib/site-packages")}).toolkits;
  Names found;
  for (const Toolkit& next : toolkits) found.push_back(next.problem + next.kind + " " + std::to_string(next.version));
  ASSERT_EQ(found, (Names{"installer 12010", "pypi 13000", "conda 12080", "installer 12090", "installer 12040"}));
  EXPECT_EQ(toolkits[2].static_runtime, path_at("conda/Library/lib/cudart_static.lib"));
  EXPECT_FALSE(toolkits[2].libraries.contains("zlib"));
}

TEST_F(WindowsCuda, FaultsAreNamed) {
  toolkit("cuda", "12.8");
  std::filesystem::remove(path_at("cuda/nvvm/bin/cicc.exe"));
  EXPECT_EQ(at_cuda_path(at("cuda")).problem, "it has no cicc.exe");
  EXPECT_EQ(at_cuda_path("C:\\absent").problem, "there is no such folder");
  EXPECT_EQ(at_cuda_path("C:\\one;C:\\two").problem, "it is a list, but must be one folder");
}

TEST_F(WindowsCuda, TheDriverIsInSystem32OrElseNvsmi) {
  set("SystemRoot", at("Windows"));
  set("ProgramW6432", at("Program Files"));
  write("bin/nvml.dll");
  EXPECT_TRUE(fails_saying("no NVIDIA driver is installed", [] { windows_driver_file("nvml.dll"); }));
  for (const char* file : {"Program Files/NVIDIA Corporation/NVSMI/nvml.dll", "Windows/System32/nvml.dll"}) {
    write(file);
    EXPECT_EQ(windows_driver_file("nvml.dll"), path_at(file));
  }
}

// The least of a DLL, by the offsets in Microsoft's "PE Format": a header at 0x40, and one section at 0x80.
std::string dll_with_constants(const std::string& constants) {
  std::string file(0x80, '\0');
  file.replace(0, 2, "MZ").replace(0x40, 2, "PE").replace(0x58, 6, ".rdata");
  file[0x3c] = 0x40;
  file[0x46] = 1;
  file[0x68] = static_cast<char>(constants.size());
  file[0x6c] = '\x80';
  return file + constants;
}

TEST_F(WindowsCuda, TorchsArchitecturesAreInItsDll) {
  const auto torch = [&] { return read_torch(path_at("torch"), {"windows", "x86_64"}); };
  const std::string dll = dll_with_constants(std::string("sm_ is a prefix") + '\0' + "sm_75 sm_90 compute_90" + '\0');
  write("torch/version.py", "__version__ = '2.7.0+cu128'\r\ncuda: Optional[str] = '12.8'\r\n");
  write("torch/lib/torch_python.dll", dll);
  EXPECT_EQ(torch().problem + torch().cuda, "12.8");
  EXPECT_EQ(torch().architectures, (Names{"sm_75", "sm_90", "compute_90"}));
  for (size_t size = 0; size < dll.size(); size += 13) {
    write("torch/lib/torch_python.dll", dll.substr(0, size));
    EXPECT_TRUE(torch().problem.ends_with("is cut short or damaged")) << size;
  }
}

}  // namespace
}  // namespace opsmith
