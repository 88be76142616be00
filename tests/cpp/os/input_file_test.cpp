#include "os/input_file.hpp"

#include <fstream>

#include "support.hpp"

#ifndef _WIN32
#include <sys/stat.h>
#endif

namespace opsmith {
namespace {

TEST(InputFile, ReadsAnyPieceAndNothingPastTheEnd) {
  const Tree tree;
  tree.write("file", "0123456789");
  const InputFile file(tree / "file");
  std::string piece(3, ' ');
  file.read(7, 3, piece.data());
  EXPECT_EQ(piece, "789");
  EXPECT_EQ(file.size(), 10);
  EXPECT_TRUE(fails_saying("cut short", [&] { file.read(8, 3, piece.data()); }));
  EXPECT_TRUE(fails_saying("not a plain file", [&] { InputFile(tree / ""); }));
}

TEST(InputFile, NoticesAWriter) {
  const Tree tree;
  tree.write("file", "0123456789");
  const InputFile file(tree / "file");
  EXPECT_FALSE(file.has_changed());
  // Windows refuses the writer.
  const bool was_written = static_cast<bool>(std::ofstream(tree / "file") << "short" << std::flush);
  EXPECT_EQ(file.has_changed(), was_written);
}

#ifndef _WIN32
TEST(InputFile, FollowsALinkAndDoesNotWaitOnAPipe) {
  const Tree tree;
  tree.write("blob", "0123");
  std::filesystem::create_symlink("blob", tree / "link");
  EXPECT_EQ(InputFile(tree / "link").size(), 4);
  ASSERT_EQ(mkfifo((tree / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(fails_saying("not a plain file", [&] { InputFile(tree / "pipe"); }));
}
#endif

}  // namespace
}  // namespace opsmith
