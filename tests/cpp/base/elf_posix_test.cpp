#include "base/elf.hpp"

#include <algorithm>

#include "support.hpp"

namespace opsmith {
namespace {

TEST(ElfLinks, AreReadFromALibraryAndNeverFromBeyondItsEnd) {
  const Tree tree;
  tree.write("a.cpp", "");
  output_of({"/usr/bin/env", "c++", "-shared", "-Wl,-soname,libb.so.2,-rpath,$ORIGIN:/only/here,--no-as-needed", "-lm",
             tree / "a.cpp", "-o", tree / "liba.so"},
            std::chrono::minutes(1));
  const std::string library = read_file(tree / "liba.so");
  const ElfLinks links = read_elf_links(BinaryReader(tree / "liba.so"));
  EXPECT_EQ(links.soname, "libb.so.2");
  EXPECT_EQ(std::count(links.needed.begin(), links.needed.end(), "libm.so.6"), 1);
  EXPECT_EQ(links.fixed_run_path, std::vector<std::string>{"/only/here"});
  EXPECT_EQ(read_elf_links({"whole", library}).soname, "libb.so.2");
  EXPECT_EQ(read_elf_links({"half", library.substr(0, library.size() / 2)}).soname, "");
  EXPECT_EQ(read_elf_links({"damaged", library.substr(0, 6) + std::string(200, '\xff')}).soname, "");
}

}  // namespace
}  // namespace opsmith
