#include "model/safetensors.hpp"

#include "samples.hpp"

namespace opsmith::model {
namespace {

testing::AssertionResult refuses_file(const std::string& content, const std::string& words) {
  const Tree tree;
  tree.write("model.safetensors", content);
  const auto open = [&] { open_model_tensors(tree / ""); };
  const testing::AssertionResult named = fails_saying("model.safetensors: ", open);
  return named ? fails_saying(words, open) : named;
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets) {
  return "\"" + name + R"(": {"dtype": "F16", "shape": )" + shape + R"(, "data_offsets": )" + offsets + "}";
}

TEST(Safetensors, FindsEachTensorInAnyOrder) {
  const std::string header = "{" + entry("a", "[2, 3]", "[2, 14]") + "," + entry("b", "[]", "[0, 2]") + "," +
                             entry("c", "[0, 5]", "[2, 2]") + R"(, "__metadata__": {"format": "pt"}}  )";
  const StoredTensors tensors = parse_safetensors_header(header, 8 + header.size() + 14);
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors.at("a").shape, (std::vector<int64_t>{2, 3}));
  EXPECT_EQ(tensors.at("a").offset, 8 + header.size() + 2);
  EXPECT_EQ(tensors.at("a").bytes, 12);
  EXPECT_EQ(tensors.at("a").float_type(), Type::kFloat16);
}

TEST(Safetensors, RefusesADamagedHeader) {
  const std::string first = entry("a", "[2]", "[0, 4]") + ",";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {first + entry("b", "[3]", "[2, 8]"), "\"b\" overlaps"},
      {first + entry("b", "[1]", "[6, 8]"), "before \"b\" belong to no tensor"},
      {first + entry("a", "[2]", "[4, 8]"), "\"a\" is given twice"},
      {entry("a", "[5]", "[0, 8]"), "do not match its shape"},
      {entry("a", "[4]", "[8, 0]"), "do not match its shape"},
      {entry("a", "[4294967296, 4294967296]", "[0, 0]"), "too large"},
      {entry("a", "[9223372036854775812]", "[0, 8]"), "lacks a valid"},
      {entry("a", "[4]", "[18446744073709551615, 7]"), "lacks a valid"},
      {entry("a", "[-2, -2]", "[0, 8]"), "lacks a valid"},
      {entry("a", "[4.0]", "[0, 8]"), "lacks a valid"},
      {entry("a", "[4]", "[0]"), "lacks a valid"},
      {entry("\\u001b[2J", "4", "[0, 8]"), R"("\u001b[2J" lacks a valid)"},
      {R"("a": 3)", "lacks a valid"},
      {R"("a": {"dtype": "F128", "shape": [], "data_offsets": [0, 8]})", "unknown dtype"},
      {"\"a\": " + std::string(100000, '['), "levels deep"},
      {"\"\xff\": 1", "header is damaged"},
  };
  for (const auto& [entries, words] : cases) EXPECT_TRUE(refuses_file(safetensors_file("{" + entries + "}", 8), words));
  EXPECT_TRUE(refuses_file(safetensors_file("[]", 0), "not a JSON object"));
}

TEST(Safetensors, RefusesAFileOfAnotherLengthOrKind) {
  const std::string whole = safetensors_of({{"a", {3}}});
  for (size_t size = 0; size < whole.size(); size += 7) EXPECT_TRUE(refuses_file(whole.substr(0, size), "cut short"));
  EXPECT_TRUE(refuses_file(whole + "x", "too long"));
  EXPECT_TRUE(refuses_file(std::string(64, '\xff'), "header is larger than 32 MiB"));
  EXPECT_TRUE(refuses_file("<!DOCTYPE html><html>", "not a safetensors file"));
  EXPECT_TRUE(refuses_file("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"));
}

TEST(Safetensors, JoinsShardsThatAgreeWithTheirIndex) {
  const Tree tree;
  const auto open_with = [&](const Json& weight_map) {
    tree.write("m/model.safetensors.index.json", "\xef\xbb\xbf" + Json{{"weight_map", weight_map}}.dump());
    return open_model_tensors(tree / "m");
  };
  tree.write("m/1.safetensors", safetensors_of({{"a", {1}}}));
  tree.write("m/2.safetensors", safetensors_of({{"b", {2}}}));
  tree.write("m/3.safetensors", safetensors_of({{"a", {1}}, {"c", {1}}}));
  tree.write("outside.safetensors", safetensors_of({{"a", {1}}}));
  EXPECT_EQ(open_with({{"a", "1.safetensors"}, {"b", "2.safetensors"}}).at("b").file->path().filename(),
            "2.safetensors");

  EXPECT_TRUE(fails_saying("1.safetensors: it lacks \"b\"", [&] { open_with({{"b", "1.safetensors"}}); }));
  EXPECT_TRUE(fails_saying("4.safetensors", [&] { open_with({{"a", "4.safetensors"}}); }));
  EXPECT_TRUE(fails_saying("another shard", [&] { open_with({{"a", "1.safetensors"}, {"c", "3.safetensors"}}); }));
  for (const std::string& shard : std::vector<std::string>{"../outside.safetensors", "..\\outside.safetensors",
                                                           to_utf8(tree / "outside.safetensors"), "model.bin", ""}) {
    EXPECT_TRUE(fails_saying("not a safetensors file beside it", [&] { open_with({{"a", shard}}); })) << shard;
  }
}

TEST(Safetensors, SaysWhatToDoWithOtherFiles) {
  const Tree tree;
  const auto open = [&] { open_model_tensors(tree / ""); };
  EXPECT_TRUE(fails_saying("has neither model.safetensors nor", open));
  tree.write("pytorch_model.bin", "");
  EXPECT_TRUE(fails_saying("save_pretrained", open));
  tree.write("adapter_config.json", "{}");
  EXPECT_TRUE(fails_saying("merge_and_unload", open));
}

TEST(SafetensorsFuzz, AcceptsOnlyTensorsThatFillTheFile) {
  const Json original = Json::parse("{" + entry("a", "[2, 3]", "[0, 12]") + "," + entry("b", "[0]", "[12, 12]") + "," +
                                    entry("c", "[2]", "[12, 16]") + R"(, "__metadata__": {"format": "pt"}})");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a run must repeat
  int accepted = 0;
  for (int round = 0; round < fuzz_rounds(); ++round) {
    const std::string header = mutated(original, random);
    try {
      uint64_t total = 0;
      for (const auto& [name, tensor] : parse_safetensors_header(header, 8 + header.size() + 16)) {
        ASSERT_GE(tensor.offset, 8 + header.size()) << header;
        ASSERT_LE(tensor.offset + tensor.bytes, 8 + header.size() + 16) << header;
        total += tensor.bytes;
      }
      ASSERT_EQ(total, 16) << header;
      ++accepted;
    } catch (const Error& error) {
      ASSERT_STRNE(error.what(), "");
    }
  }
  EXPECT_GT(accepted, fuzz_rounds() / 10);
}

}  // namespace
}  // namespace opsmith::model
