#include "wheel/build_files.hpp"

#include "support.hpp"
#include "wheel/leftovers.hpp"

namespace opsmith {
namespace {

std::string found_in(const std::string& file, const std::string& text,
                     std::string (*find)(const std::filesystem::path&)) {
  const Tree tree;
  tree.write("project/" + file, text);
  return find(tree / "project");
}

TEST(BuildFiles, ShowTheOptionThatSwitchesCudaOn) {
  for (const auto& [text, argument] : std::map<std::string, std::string>{
           {R"x(set(COMPUTE_BACKEND "cpu" CACHE STRING "Where it runs (cpu, cuda, hip)"))x", "-DCOMPUTE_BACKEND=cuda"},
           {"option(TOY_CUDA_FP16 \"half\" OFF)\r\n  OPTION (TOY_CUDA \"use CUDA\" OFF)\r\n", "-DTOY_CUDA=ON"},
           {"option(USE_CUDA \"on already\" ON)", ""},
           {"# option(USE_CUDA \"gone\" OFF)", ""},
           {"option(TOY_NO_CUDA \"the reverse\" OFF)", ""},
           {"option(`id`CUDA \"not a name\" OFF)", ""}}) {
    EXPECT_EQ(found_in("vendor/CMakeLists.txt", text, cuda_switch_of), argument) << text;
  }
}

TEST(BuildFiles, ShowWhereAProjectChoosesItsArchitectures) {
  for (const char* line :
       {"flags = ['-gencode', 'arch=compute_60,code=sm_60']", "NVCC = nvcc -arch sm_52",
        "os.environ[\"TORCH_CUDA_ARCH_LIST\"] = \"3.7;5.0\"", "set(CMAKE_CUDA_ARCHITECTURES ${MINE})",
        "set_target_properties(a PROPERTIES CUDA_ARCHITECTURES \"52;61\")"}) {
    EXPECT_EQ(found_in("setup.py", std::string("x\n\n") + line, own_architectures_of), "setup.py:3") << line;
  }
  for (const char* line : {"# -arch=sm_52", "f'arch=compute_{number}'", "os.environ.get('TORCH_CUDA_ARCH_LIST')"}) {
    EXPECT_EQ(found_in("setup.py", line, own_architectures_of), "") << line;
  }
  EXPECT_EQ(found_in("out/CMakeFiles/a.cmake", "set(CMAKE_CUDA_ARCHITECTURES 75)", own_architectures_of), "");
}

TEST(Leftovers, AreOnlyWhatTheBuildMadeAndWouldPack) {
  const Tree tree;
  const std::vector<std::string> old = {"toy/libold.so", "build/lib/old.py"};
  const std::vector<std::string> packed = {"toy/libnew.so.1", "toy/a.pyd", "build/lib.linux-x86_64/toy/a.py",
                                           "build/bdist.linux-x86_64/wheel/a.py"};
  const std::vector<std::string> others = {"build/temp.linux-x86_64/a.o", "toy/notes.py", ".venv/libz.so"};
  for (const std::string& name : old) tree.write("project/" + name, "");
  {
    const Leftovers leftovers(tree / "project");
    for (const auto& names : {old, packed, others}) {
      for (const std::string& name : names) tree.write("project/" + name, "new");
    }
  }
  for (const std::string& name : packed) EXPECT_FALSE(is_file(tree / ("project/" + name))) << name;
  for (const auto& names : {old, others}) {
    for (const std::string& name : names) EXPECT_TRUE(is_file(tree / ("project/" + name))) << name;
  }
}

}  // namespace
}  // namespace opsmith
