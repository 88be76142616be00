#include "build/linking.hpp"

#include "base/text.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

std::string sorted(const std::string& flags, Backend backend) {
  const SortedFlags result = sort_flags(split(flags, " "), backend);
  return join(result.compile, " ") + " | " + join(result.link, " ");
}

TEST(Linking, GivesTheLinkOnlyTheFlagsThatItNeeds) {
  EXPECT_EQ(sorted("-ffast-math -fopenmp -L /a -lz -Xlinker -x -x c++ -Wl,-O1", Backend::kCpu),
            "-ffast-math -fopenmp -x c++ | -fopenmp -L /a -lz -Xlinker -x -Wl,-O1");
  EXPECT_EQ(sorted("-lineinfo -Xcompiler=-Wall,-fopenmp", Backend::kCuda),
            "-lineinfo -Xcompiler=-Wall,-fopenmp | -fopenmp");
  EXPECT_EQ(sorted("--compiler-options -fopenmp -L /a -Xlinker -z,now", Backend::kCuda),
            "--compiler-options -fopenmp -L /a -Xlinker -z,now | -fopenmp -L/a -Xlinker -z -Xlinker now");
  EXPECT_EQ(sorted("-fopenmp", Backend::kCuda), "-Xcompiler=-fopenmp | -fopenmp");
}

TEST(Linking, NamesAToolkitsLibraryByItsPath) {
  const Linkage linkage = link_libraries({"curand", "m"}, {}, {.libraries = {{"curand", "/a,b/libcurand.so.10"}}});
  EXPECT_NE(join(linkage.arguments, " ").find(" /a,b/libcurand.so.10 -Xlinker -rpath -Xlinker /a,b -lm "),
            std::string::npos);
  EXPECT_EQ(linkage.dependencies.toolkit, std::vector<std::filesystem::path>{"/a,b/libcurand.so.10"});
}

}  // namespace
}  // namespace opsmith
