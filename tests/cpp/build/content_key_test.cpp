#include "build/content_key.hpp"

#include "base/checksum.hpp"
#include "base/sha256.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

TEST(Sha256, MatchesTheStandardsExamples) {
  EXPECT_EQ(sha256(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
}

TEST(Checksum, MatchesXxh64) {
  EXPECT_EQ(checksum(""), 0xef46db3751d8e999U);
  EXPECT_EQ(checksum("abc"), 0x44bc2cf5ad770999U);
  EXPECT_EQ(checksum("xxhash", 20141025), 0xb559b98d844e0635U);
  EXPECT_EQ(checksum("Nobody inspects the spammish repetition"), 0xfbcea83c8a378bf1U);
}

struct Sources {
  Sources() {
    tree.write("op/cpu/a.cpp", "#include <vector>\n#include \"near.hpp\"\n #  include <common/far.hpp>\n");
    tree.write("op/cpu/near.hpp", "#include \"cpu/near.hpp\"\n#include \"opsmith/op.hpp\"");
    tree.write("op/cuda/unused.cuh", "");
    tree.write("ops/common/far.hpp", "");
    tree.write("include/opsmith/op.hpp", "");
    recipe.sources = {"cpu/a.cpp"};
  }

  std::string key(const std::string& processor = "x86_64") const {
    const Manifest op{"x", tree / "op", {{Backend::kCpu, recipe}}};
    return content_key(
        make_blueprint({tree / "include", tree / "ops", "", ""}, op, Backend::kCpu, {"linux", processor}));
  }

  bool depends_on(const std::string& file) const {
    const std::string before = key();
    tree.write(file, read_file(tree / file) + "\n// edited");
    return key() != before;
  }

  Tree tree;
  Recipe recipe;
};

TEST(ContentKey, IsTheSameInAnotherFolder) { EXPECT_EQ(Sources().key(), Sources().key()); }

TEST(ContentKey, FollowsIncludesAndNothingElse) {
  const Sources sources;
  for (const char* file : {"op/cpu/a.cpp", "op/cpu/near.hpp", "ops/common/far.hpp", "include/opsmith/op.hpp"}) {
    EXPECT_TRUE(sources.depends_on(file)) << file;
  }
  EXPECT_FALSE(sources.depends_on("op/cuda/unused.cuh"));
}

TEST(ContentKey, TakesEveryHeaderWhenAMacroNamesOne) {
  const Sources sources;
  sources.tree.write("op/cpu/a.cpp", "#include CHOSEN\n");
  EXPECT_TRUE(sources.depends_on("op/cuda/unused.cuh"));
}

TEST(ContentKey, TellsAnIncludeFromAMentionOfOne) {
  const Sources sources;
  sources.tree.write("op/cpu/a.cpp", "// See the #include lines.\nauto text = \"#include NAME\";\n");
  EXPECT_FALSE(sources.depends_on("op/cuda/unused.cuh"));
  for (const char* before : {"\xef\xbb\xbf", "int a;\r\n \t", "/* why */ "}) {
    sources.tree.write("op/cpu/a.cpp", std::string(before) + "#include CHOSEN\n");
    EXPECT_TRUE(sources.depends_on("op/cuda/unused.cuh")) << before;
  }
}

TEST(ContentKey, ChangesWithFlagsMacrosAndPlatform) {
  Sources sources;
  const std::string plain = sources.key();
  EXPECT_NE(sources.key("aarch64"), plain);
  sources.recipe.flags = {"-g"};
  const std::string with_flag = sources.key();
  EXPECT_NE(with_flag, plain);
  sources.recipe.defines = {"A"};
  EXPECT_NE(sources.key(), with_flag);
}

TEST(ContentKey, FollowsRelativePathsInFlags) {
  const std::pair<const char*, const char*> cases[] = {
      {"-include k.h", "op/k.h"},   {"-imacros k.h", "op/k.h"},
      {"/FIk.h", "op/k.h"},         {"-Iv -include k.h", "op/v/k.h"},
      {"-Iv", "op/v/vector"},       {"-isystem ../v", "v/vector"},
      {"-Wp,-I,v", "op/v/vector"},  {"-Xpreprocessor -Iv", "op/v/vector"},
      {"-L v -lk", "op/v/libk.a"},  {"-Wl,-Lv,-l:k.a", "op/v/k.a"},
      {"-Wl,v/k.a", "op/v/k.a"},    {"-Xlinker -T -Xlinker k.ld", "op/k.ld"},
      {"@more.rsp", "op/more.rsp"}, {"-fprofile-use=k.gcda", "op/k.gcda"}};
  for (const auto& [flags, file] : cases) {
    Sources sources;
    sources.tree.write(file, "");
    EXPECT_FALSE(sources.depends_on(file)) << flags;
    sources.recipe.flags = split(flags, " ");
    EXPECT_TRUE(sources.depends_on(file)) << flags;
  }
}

TEST(ContentKey, CoversLibraries) {
  Sources sources;
  const std::string plain = sources.key();
  sources.recipe.libraries = {"m"};
  const std::string with_one = sources.key();
  EXPECT_NE(with_one, plain);
  sources.recipe.libraries = {"z"};
  EXPECT_NE(sources.key(), with_one);
  sources.tree.write("op/libown.a", "");
  sources.recipe.library_files = {"libown.a"};
  EXPECT_TRUE(sources.depends_on("op/libown.a"));
}

}  // namespace
}  // namespace opsmith
