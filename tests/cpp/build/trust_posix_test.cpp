#include "build/trust.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "os/exposure.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

namespace fs = std::filesystem;

std::string weak_point(const fs::path& path) {
  const std::optional<Exposure> exposure = find_exposure(path);
  return exposure ? exposure->path.filename().string() + ": " + exposure->reason : "none";
}

struct Layout {
  Layout() {
    for (const char* folder : {"open/inner", "safe"}) make_folders(tree / folder);
    chmod((tree / "open").c_str(), 0777);
  }

  Tree tree;
};

TEST(Exposure, CoversEveryFolderOnTheWay) {
  const Layout layout;
  EXPECT_EQ(weak_point(layout.tree / "safe/not/yet"), "none");
  EXPECT_EQ(weak_point(layout.tree / "open/inner/not/yet"), "open: every user can write to it");
  chmod((layout.tree / "open").c_str(), 01777);
  EXPECT_EQ(weak_point(layout.tree / "open/inner"), "none");
}

TEST(Exposure, CoversBothEndsOfALink) {
  const Layout layout;
  fs::create_symlink("../open/inner", layout.tree / "safe/out");
  fs::create_symlink(layout.tree / "safe", layout.tree / "open/in");
  fs::create_symlink(layout.tree / "safe", layout.tree / "fine");
  fs::create_symlink("loop", layout.tree / "loop");
  EXPECT_EQ(weak_point(layout.tree / "safe/out"), "open: every user can write to it");
  EXPECT_EQ(weak_point(layout.tree / "open/in"), "open: every user can write to it");
  EXPECT_EQ(weak_point(layout.tree / "fine"), "none");
  EXPECT_EQ(weak_point(layout.tree / "loop"), "none");
}

TEST(Exposure, JudgesOwnersAndGroups) {
  const Layout layout;
  const fs::path safe = layout.tree / "safe";
  EXPECT_EQ(weak_point("/usr/bin"), "none");
  // Only the administrator can give a file away.
  if (geteuid() != 0) return;
  chmod(safe.c_str(), 0775);
  EXPECT_EQ(weak_point(safe), "none");
  ASSERT_EQ(chown(safe.c_str(), 0, 100), 0);
  EXPECT_EQ(weak_point(safe), "safe: its group can write to it");
  chmod(safe.c_str(), 0755);
  ASSERT_EQ(chown(safe.c_str(), 4321, 0), 0);
  EXPECT_EQ(weak_point(safe), "safe: it belongs to user 4321");
}

TEST(Trust, ThePackageIsTrustedWhereverItIs) {
  const Layout layout;
  const fs::path inner = layout.tree / "open/inner";
  const fs::path safe = layout.tree / "safe";
  EXPECT_NO_THROW(require_trusted({"", "", inner, safe}, inner / "x.so"));
  fs::create_symlink(inner, layout.tree / "link");
  EXPECT_NO_THROW(require_trusted({"", "", inner, layout.tree / "link"}, layout.tree / "link/x.so"));
  EXPECT_TRUE(fails_saying("fix: chmod go-w", [&] { require_trusted({"", "", safe, inner}, inner / "x.so"); }));
}

}  // namespace
}  // namespace opsmith
