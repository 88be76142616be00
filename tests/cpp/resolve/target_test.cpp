#include "resolve/target.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

TEST(Target, IsKnownByItsUsualNames) {
  for (const char* name :
       {"windows-x86_64", "x86_64-w64-mingw32", "x86_64-pc-windows-msvc", "win_amd64", "win-64", "Win64"}) {
    EXPECT_EQ(name_of(parse_target(name)), "windows-x86_64") << name;
  }
  for (const char* name : {"linux-aarch64", "aarch64-linux-gnu", "aarch64-unknown-linux-gnu", "linux/arm64"}) {
    EXPECT_EQ(name_of(parse_target(name)), "linux-aarch64") << name;
  }
  for (const char* name : {"linux_x86_64", "x86_64-conda-linux-gnu", "linux-64", "linux/amd64"}) {
    EXPECT_EQ(name_of(parse_target(name)), "linux-x86_64") << name;
  }
  EXPECT_FALSE(is_foreign(parse_target("native")));
}

TEST(Target, IsNotGuessed) {
  for (const char* name : {"", "linux", "linux-x86", "win32", "windows-arm64", "x86_64-linux-musl",
                           "arm64-apple-darwin", "linux-windows-x64", "linux-arm64-amd64"}) {
    EXPECT_TRUE(fails_saying("the targets are linux-x86_64", [&] { parse_target(name); })) << name;
  }
}

TEST(Target, NeedsACompilerForItsSystemAndProcessor) {
  Compiler native{.origin = "CXX=g++", .command = {"g++"}, .processor = "x86_64"};
  native.system = "linux";
  const auto choose = [&](const char* target) {
    resolve_cross({native}, {.platform = parse_target(target)}, [](const Toolchain& /*tried*/) { return ""; });
  };
  EXPECT_TRUE(fails_saying("CXX=g++  it makes code for linux, not for windows\n  fix: put x86_64-w64-mingw32-g++",
                           [&] { choose("win64"); }));
  EXPECT_TRUE(fails_saying("not for aarch64\n  fix: put aarch64-linux-gnu-g++", [&] { choose("linux-arm64"); }));
}

}  // namespace
}  // namespace opsmith
