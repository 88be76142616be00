#include "build/trial.hpp"

#include "build/files_read.hpp"
#include "build/trial_record.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

TEST(Trial, QuotesTheLineThatNamesTheFault) {
  EXPECT_EQ(first_error("nvcc warning : old\nIn file included from a.h:1:\r\nb.h:2: error: no\nb.h:3: error: nor\n"),
            "b.h:2: error: no");
  EXPECT_EQ(first_error("ld: cannot find -lm\ncollect2: error: ld returned 1\n"), "ld: cannot find -lm");
  EXPECT_EQ(first_error("\nSegmentation fault\n"), "Segmentation fault");
}

TEST(TrialRecord, ReadsTheRulesOfGccAndOfNvcc) {
  const std::set<std::string> files = {"/a b/c.h", "/d$.h", "/e#.h"};
  EXPECT_EQ(parse_dependencies("/s\\ t/u.o: /a\\ b/c.h \\\n /d$$.h /e\\#.h\n"), files);
  EXPECT_EQ(parse_dependencies("u.o : /a\\ b/c.h \\\r\n    /d$.h \\\r\n    /e#.h"), files);
}

TEST(TrialRecord, HoldsUntilAFileChanges) {
  const Tree tree;
  tree.write("header.h", "one");
  const TrialRecord record(tree / "cache", "question");
  EXPECT_EQ(record.read(), std::nullopt);
  record.write("no", {to_utf8(tree / "header.h")});
  EXPECT_EQ(record.read(), "no");
  EXPECT_EQ(TrialRecord(tree / "cache", "another question").read(), std::nullopt);
  tree.write("header.h", "longer");
  EXPECT_EQ(record.read(), std::nullopt);
}

}  // namespace
}  // namespace opsmith
