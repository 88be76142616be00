#include "os/environment.hpp"
#include "os/exposure.hpp"
#include "os/library.hpp"
#include "os/links.hpp"
#include "os/lock.hpp"
#include "os/system_windows.hpp"
#include "os/tree.hpp"
#include "set_variable.hpp"
#include "support.hpp"
// It needs <windows.h> first.
#include <sddl.h>

namespace opsmith {
namespace {

namespace fs = std::filesystem;

fs::path long_folder(const Tree& tree) {
  const std::string name = "é 日本 " + std::string(100, 'x');
  return tree / (name + "/" + name + "/" + name);
}

TEST(Files, FailuresGiveThePathAndTheReason) {
  EXPECT_TRUE(fails_saying("cannot read C:/nö/such: ", [] { read_file(L"C:/nö/such"); }));
  EXPECT_TRUE(fails_saying("(error 3)", [] { write_file("C:/no/such", "x"); }));
  const Tree tree;
  for (const fs::path& path : {tree / "", fs::path("NUL")}) {
    EXPECT_FALSE(is_file(path));
    EXPECT_TRUE(fails_saying("not a plain file", [&] { read_small_file(path, 10); }));
  }
}

TEST(Files, PathsMayBeLongAndHoldAnyLetter) {
  const Tree tree;
  const fs::path folder = long_folder(tree);
  // Wine takes a long path without the prefix too.
  EXPECT_TRUE(windows::system_path(folder).starts_with(LR"(\\?\)"));
  make_folders(folder);
  write_file(folder / "a", "old");
  replace_file(folder / "a", "new\r\n\x1a.");
  EXPECT_FALSE(move_path(folder / "a", folder / L"ü"));
  EXPECT_EQ(list_folder(folder), std::vector{folder / L"ü"});
  EXPECT_EQ(read_file(folder / L"Ü"), "new\r\n\x1a.");
  EXPECT_EQ(FileLock(folder / "lock").try_take(), FileLock::Attempt::kTaken);
  EXPECT_FALSE(remove_tree(folder.parent_path().parent_path()));
  EXPECT_TRUE(list_folder(tree / "").empty());
}

TEST(Files, AReadOnlyOneIsRemoved) {
  const Tree tree;
  tree.write("folder/file", "");
  ASSERT_TRUE(SetFileAttributesW((tree / "folder/file").c_str(), FILE_ATTRIBUTE_READONLY));
  EXPECT_FALSE(remove_tree(tree / "folder"));
  EXPECT_TRUE(list_folder(tree / "").empty());
}

TEST(Links, NeedNoPrivilege) {
  const Tree tree;
  tree.write("folder/inner/file", "text");
  make_link("folder", tree / "second");
  EXPECT_EQ(read_file(tree / "second/inner/file"), "text");
  EXPECT_FALSE(remove_tree(tree / "second"));
  EXPECT_EQ(read_file(tree / "folder/inner/file"), "text");
  EXPECT_TRUE(fails_saying("cannot make the link", [&] { make_link("absent", tree / "third"); }));
}

TEST(Library, FindsWhatItNeedsInItsOwnFolder) {
  const Tree tree;
  const fs::path folder = long_folder(tree);
  make_folders(folder);
  write_file(folder / "needing.dll", read_file(NEEDING_DLL));
  EXPECT_TRUE(fails_saying("a DLL that it needs is missing", [&] { const Library library(folder / "needing.dll"); }));
  write_file(folder / fs::path(NEEDED_DLL).filename(), read_file(NEEDED_DLL));
  EXPECT_EQ(find_loaded_symbol("needing.dll", "answer"), nullptr);

  const Library library(folder / "needing.dll");
  EXPECT_EQ(reinterpret_cast<int (*)()>(library.symbol("answer"))(), 42);
  EXPECT_EQ(library.symbol("six"), nullptr);
  EXPECT_EQ(reinterpret_cast<int (*)()>(find_loaded_symbol("needing.dll", "six"))(), 6);
  EXPECT_EQ(find_loaded_symbol("needing.dll", "no_such_symbol"), nullptr);
}

TEST(Library, FindsWhatItNeedsOnThePath) {
  const Tree tree;
  tree.write("op/needing.dll", read_file(NEEDING_DLL));
  const std::string before = environment_variable("PATH");
  set_variable("PATH", before + ";" + to_utf8(fs::absolute(NEEDED_DLL).parent_path()));
  const Library library(tree / "op/needing.dll");
  set_variable("PATH", before);
  EXPECT_EQ(reinterpret_cast<int (*)()>(library.symbol("answer"))(), 42);
}

TEST(Library, IsNotTakenFromTheCurrentFolder) {
  const Tree tree;
  tree.write("planted.dll", read_file(NEEDED_DLL));
  const fs::path before = fs::current_path();
  fs::current_path(tree / "");
  EXPECT_TRUE(fails_saying("planted.dll", [] { const Library library("planted.dll"); }));
  fs::current_path(before);
  EXPECT_EQ(own_binary().filename(), "builder_test.exe");
}

TEST(Exposure, IsAFolderThatEveryoneCanChange) {
  const Tree tree;
  tree.write("open/inner/file", "");
  EXPECT_FALSE(find_exposure(tree / "open/inner/file"));
  PSECURITY_DESCRIPTOR rights = nullptr;
  ASSERT_TRUE(
      ConvertStringSecurityDescriptorToSecurityDescriptorW(L"D:(A;;FA;;;WD)", SDDL_REVISION_1, &rights, nullptr));
  ASSERT_TRUE(SetFileSecurityW((tree / "open").c_str(), DACL_SECURITY_INFORMATION, rights));
  LocalFree(rights);
  for (const char* name : {"open", "open/inner/file", "open/absent"}) {
    const Exposure exposure = find_exposure(tree / name).value_or(Exposure());
    EXPECT_EQ(exposure.path.filename(), "open") << name;
    EXPECT_EQ(exposure.reason, "every user can write to it");
  }
}

}  // namespace
}  // namespace opsmith
