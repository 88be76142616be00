#include "build/manifest.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

using Strings = std::vector<std::string>;

Manifest manifest_from(const std::string& text) {
  const Tree tree;
  for (const char* file : {"a.cpp", "b.cpp", "c.cu", "headers/h.hpp", "libown.a", "lib/libz.so.1"})
    tree.write(std::string("op/") + file, "");
  tree.write("op/op.json", text);
  return read_manifest(tree / "op");
}

testing::AssertionResult is_refused_manifest(const std::string& text, const std::string& words) {
  return fails_saying("op.json: " + words, [&] { manifest_from(text); });
}

std::string with(const std::string& members) { return R"({"format": 1, "name": "x", )" + members + "}"; }

TEST(Manifest, MergesSharedSettingsIntoEachBackend) {
  const Manifest op = manifest_from(with(R"("include_dirs": ["headers"], "defines": ["A"],
      "cpu": {"sources": ["a.cpp"], "simd_sources": ["b.cpp"], "defines": ["B=1"], "flags": ["-g"]},
      "cuda": {"sources": ["c.cu"], "min_arch": "7.5"})"));
  const Recipe& cpu = op.backends.at(Backend::kCpu);
  const Recipe& cuda = op.backends.at(Backend::kCuda);
  EXPECT_EQ(op.name, "x");
  EXPECT_EQ(cpu.simd_sources, Strings{"b.cpp"});
  EXPECT_EQ(cpu.defines, (Strings{"A", "B=1"}));
  EXPECT_EQ(cpu.flags, Strings{"-g"});
  EXPECT_EQ(cuda.defines, Strings{"A"});
  EXPECT_EQ(cuda.include_dirs, Strings{"headers"});
  EXPECT_EQ(cuda.min_capability, 75);
}

TEST(Manifest, SyntaxMistakesNameTheLine) {
  EXPECT_TRUE(is_refused_manifest("{\n\"format\": 1,\n}", "parse error at line 3"));
  EXPECT_TRUE(is_refused_manifest("[]", "the manifest must be a JSON object"));
}

TEST(Manifest, OtherMistakesNameTheKey) {
  EXPECT_TRUE(is_refused_manifest(R"({"name": "x"})", R"("format" is missing)"));
  EXPECT_TRUE(is_refused_manifest(R"({"format": 2, "novelty": 0})", R"("format" must be 1)"));
  EXPECT_TRUE(is_refused_manifest(R"({"format": 1, "name": "../x"})", R"("name" must be)"));
  EXPECT_TRUE(is_refused_manifest(R"({"format": 1, "name": "x"})", R"("cpu" and "cuda" are both missing)"));
  EXPECT_TRUE(is_refused_manifest(with(R"("cpu": [])"), R"("cpu" must be an object)"));
  EXPECT_TRUE(is_refused_manifest(with(R"("cpu": {})"), R"("cpu.sources" must name at least one file)"));
  EXPECT_TRUE(
      is_refused_manifest(with(R"("cpu": {"source": []})"), R"("cpu.source" is not a key; the keys here are sources)"));
  EXPECT_TRUE(is_refused_manifest(with(R"("cpu": {"sources": "a.cpp"})"), R"("cpu.sources" must be a list)"));
  EXPECT_TRUE(is_refused_manifest(with(R"("cpu": {"sources": [1]})"), R"("cpu.sources" must hold only strings)"));
  EXPECT_TRUE(
      is_refused_manifest(with(R"("cpu": {"sources": ["z.cpp"]})"), R"("cpu.sources" names z.cpp, but there is no)"));
  EXPECT_TRUE(
      is_refused_manifest(with(R"("cpu": {"sources": ["a.cpp", "a.cpp"]})"), R"("cpu.sources" names a.cpp twice)"));
  EXPECT_TRUE(is_refused_manifest(with(R"("cuda": {"min_arch": 7.5})"), R"("cuda.min_arch" must be a string)"));
  EXPECT_TRUE(
      is_refused_manifest(with(R"("cuda": {"min_arch": "T4"})"), R"("cuda.min_arch" must be a compute capability)"));
  EXPECT_TRUE(
      is_refused_manifest(with(R"("cuda": {"sources": ["c.cu"], "flags": ["-DA=$B"]})"), R"("cuda.flags" holds)"));
}

TEST(Manifest, SuggestsWhatWasMeant) {
  const auto advises = [](const std::string& members, const std::string& words) {
    return fails_saying("\n  fix: " + words, [&] { manifest_from(with(members)); });
  };
  EXPECT_TRUE(advises(R"("cpu": {"soruces": []})", R"(did you mean "sources"?)"));
  EXPECT_TRUE(advises(R"("cpu": {"libs": []})", R"(did you mean "libraries"?)"));
  EXPECT_TRUE(advises(R"("CUDA": {})", R"(did you mean "cuda"?)"));
  EXPECT_TRUE(advises(R"("sources": [])", R"(it belongs under "cpu" or under "cuda")"));
  EXPECT_TRUE(advises(R"("cpu": {"name": "x"})", "it belongs at the top level"));
  EXPECT_TRUE(advises(R"("cpu": {"minarch": "7.5"})", R"(did you mean "min_arch"? It belongs under "cuda")"));
#ifndef _WIN32  // where that is the same file
  EXPECT_TRUE(advises(R"("cpu": {"sources": ["headers/H.hpp"]})", "did you mean headers/h.hpp?"));
#endif
  EXPECT_TRUE(advises(R"("cpu": {"sources": ["*.cpp"]})", "name each one"));
  EXPECT_TRUE(fails_saying(R"(did you mean "format"?)", [] { manifest_from(R"({"fromat": 1})"); }));
}

TEST(Manifest, TellsLibraryFilesFromNames) {
  const Manifest op = manifest_from(
      with(R"("libraries": ["m"], "cpu": {"sources": ["a.cpp"], "libraries": ["own", "lib/libz.so.1", "dl"]})"));
  EXPECT_EQ(op.backends.at(Backend::kCpu).libraries, (Strings{"m", "dl"}));
  EXPECT_EQ(op.backends.at(Backend::kCpu).library_files, (Strings{"libown.a", "lib/libz.so.1"}));
  for (const std::string item : {"-lm", "libcurand.so", "lib/absent.a"}) {
    EXPECT_TRUE(is_refused_manifest(with(R"("cpu": {"sources": ["a.cpp"], "libraries": [")" + item + "\"]}"),
                                    "\"cpu.libraries\""));
  }
}

}  // namespace
}  // namespace opsmith
