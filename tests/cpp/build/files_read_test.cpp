#include "build/files_read.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

using Files = std::set<std::string>;

TEST(FilesRead, AreTakenFromTheListsOfGccAndOfCl) {
  const Tree tree;
  tree.write("a.d", "a.o: /a.cpp /k.h\n");
  tree.write("b.json", R"({"Version": "1.2", "Data": {"Source": "c:\\b.cpp", "Includes": ["c:\\my sdk\\k.h"]}})");
  EXPECT_EQ(files_compiled(tree / ""), (Files{"/a.cpp", "/k.h", "c:\\my sdk\\k.h"}));
}

TEST(FilesRead, AreTakenOutOfEachLinkersTrace) {
  const Tree tree;
  const Files files = {"plain (1).so", "bfd.a", "thin.o", "lld.a", "libold.so"};
  for (const std::string& file : files) tree.write(file, "");
  std::string output = "plain (1).so\n(bfd.a)thin.o\nld: warning: bfd.a is odd\nlld.a(x.o)\n-lold (libold.so)\n";
  EXPECT_EQ(take_files_linked(output, tree / ""), files);
  EXPECT_EQ(output, "ld: warning: bfd.a is odd");
}

}  // namespace
}  // namespace opsmith
