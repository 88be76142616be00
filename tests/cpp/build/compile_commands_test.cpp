#include "build/compile_commands.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

TEST(CompileCommands, AreNotWrittenForABundledOp) {
  const Tree tree;
  const Folders folders{tree / "include", tree / "ops", "", ""};
  for (const std::string folder : {"ops/x", "mine/x"}) {
    tree.write(folder + "/a.cpp", "");
    Manifest op{"x", tree / folder, {}};
    op.backends[Backend::kCpu].sources = {"a.cpp"};
    write_compile_commands(folders, make_blueprint(folders, op, Backend::kCpu, {"linux", "x86_64"}), {});
  }
  EXPECT_FALSE(is_file(tree / "ops/x/compile_commands.json"));
  EXPECT_TRUE(is_file(tree / "mine/x/compile_commands.json"));
}

}  // namespace
}  // namespace opsmith
