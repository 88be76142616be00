#include "build/soname.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

TEST(Soname, IsReadFromALibraryAndNeverFromBeyondItsEnd) {
  const Tree tree;
  tree.write("a.cpp", "");
  output_of({"/usr/bin/env", "c++", "-shared", "-Wl,-soname,libb.so.2", tree / "a.cpp", "-o", tree / "liba.so"},
            std::chrono::minutes(1));
  const std::string library = read_file(tree / "liba.so");
  EXPECT_EQ(soname_of(library), "libb.so.2");
  EXPECT_EQ(soname_of(library.substr(0, library.size() / 2)), "");
  EXPECT_EQ(soname_of(library.substr(0, 6) + std::string(200, '\xff')), "");
}

}  // namespace
}  // namespace opsmith
