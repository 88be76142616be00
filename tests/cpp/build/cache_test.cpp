#include "build/cache.hpp"

#include "support.hpp"

namespace opsmith {
namespace {

#ifdef _WIN32
constexpr const char* kSystemsLibrary = "kernel32.dll";
#else
constexpr const char* kSystemsLibrary = "libc.so.6";
#endif

Slot slot() { return {"x", Backend::kCuda, "key"}; }

struct Caches {
  // The library is the name of its cache and its architectures, so that a test can see which one it got.
  Entry add(const std::string& cache, const std::string& architectures, const std::string& tail = "") const {
    tree.write("built.so", cache + " " + architectures + tail);
    return SlotWriter(tree / cache, slot(), {})
        .publish(tree / "built.so",
                 {.toolkit = {.version = 13000}, .architectures = parse_architectures(architectures)});
  }

  std::string find(int capability, int glibc_minor = 36) const {
    const GpuTarget target{.gpus = {{"card", capability}}, .driver_version = 13000};
    const auto entry = find_entry({tree / "package", tree / "user"}, slot(), target, glibc_minor);
    return entry ? read_file(entry->library) : "nothing";
  }

  Tree tree;
};

TEST(Cache, PrefersMachineCodeAndThenThePackage) {
  const Caches caches;
  caches.add("package", "7.5+PTX");
  caches.add("user", "7.5;9.0a");
  EXPECT_EQ(caches.find(75), "package 7.5+PTX");
  EXPECT_EQ(caches.find(90), "user 7.5;9.0a");
  EXPECT_EQ(caches.find(120), "package 7.5+PTX");
  EXPECT_EQ(caches.find(70), "nothing");
}

TEST(Cache, PassesOverALibraryThatNeedsANewerGlibc) {
  const Caches caches;
  caches.add("user", "9.0", " GLIBC_2.2.5 GLIBC_2.35 GLIBC_2.14");
  EXPECT_EQ(caches.find(90, 34), "nothing");
  EXPECT_NE(caches.find(90, 35), "nothing");
}

TEST(Cache, ReplacesADamagedEntry) {
  const Caches caches;
  const Entry entry = caches.add("user", "9.0");
  for (const auto& file : {entry.library, entry.library.parent_path() / "entry.json"}) {
    write_file(file, "{");
    EXPECT_EQ(caches.find(90), "nothing");
    caches.add("user", "9.0");
    EXPECT_EQ(caches.find(90), "user 9.0");
  }
}

void replace_in(const std::filesystem::path& file, const std::string& from, const std::string& to) {
  std::string text = read_file(file);
  write_file(file, text.replace(text.find(from), from.size(), to));
}

TEST(Cache, NoticesDamageThatKeepsTheSize) {
  const Caches caches;
  const Entry entry = caches.add("user", "9.0");
  replace_in(entry.library, "user", "usEr");
  EXPECT_EQ(caches.find(90), "nothing");
  caches.add("user", "9.0");
  EXPECT_EQ(caches.find(90), "user 9.0");
  replace_in(entry.library.parent_path() / "entry.json", "sm_90", "sm_80");
  EXPECT_EQ(caches.find(80), "nothing");
}

TEST(Cache, FallsBackFromADamagedEntryToASoundOne) {
  const Caches caches;
  replace_in(caches.add("package", "9.0").library, "9.0", "9.1");
  caches.add("user", "7.5+PTX");
  EXPECT_EQ(caches.find(90), "user 7.5+PTX");
}

TEST(Cache, ChecksAnEntryThatHasNoChecksum) {
  const Caches caches;
  const Entry entry = caches.add("user", "9.0");
  write_file(entry.library.parent_path() / "entry.json", R"({"format": 1, "op": "x", "backend": "cuda", "size": 8,
      "compiler": "g++", "glibc_minor": 0, "toolkit_version": 13000, "architectures": "sm_90"})");
  EXPECT_EQ(caches.find(90), "user 9.0");
  replace_in(entry.library, "user", "usEr");
  EXPECT_EQ(caches.find(90), "nothing");
}

TEST(Cache, NeedsTheToolkitsLibrariesWhereTheyWereOrOnTheSearchPath) {
  for (const std::string name : {"libonly_here.so.10", kSystemsLibrary}) {
    const Caches caches;
    caches.tree.write("toolkit/" + name, "");
    caches.tree.write("built.so", "code");
    SlotWriter(caches.tree / "user", slot(), {})
        .publish(caches.tree / "built.so", {.toolkit = {.version = 13000}, .architectures = parse_architectures("9.0")},
                 {.toolkit = {caches.tree / "toolkit" / name}});
    EXPECT_EQ(caches.find(90), "code");
    std::filesystem::remove_all(caches.tree / "toolkit");
    EXPECT_EQ(caches.find(90), name == kSystemsLibrary ? "code" : "nothing");
  }
}

TEST(Cache, WaitingForAnotherBuildCanBeCancelled) {
  const Tree tree;
  const SlotWriter first(tree / "user", slot(), {});
  std::string told;
  const Observer observer{[&](const std::string& line) { told = line; }, [] { return true; }};
  EXPECT_TRUE(fails_saying("cancelled", [&] { const SlotWriter second(tree / "user", slot(), observer); }));
  EXPECT_EQ(told, "waiting for another build of x (cuda)");
}

TEST(Cache, CleaningSparesRunningBuildsAndOtherFiles) {
  const Caches caches;
  caches.add("user", "9.0");
  caches.tree.write("user/notes.txt", "mine");
  const SlotWriter running(caches.tree / "user", {"y", Backend::kCpu, "key"}, {});
  const Cleaned cleaned = clean_cache(caches.tree / "user");
  EXPECT_EQ(cleaned.libraries, 1U);
  EXPECT_EQ(cleaned.busy_slots, 1U);
  EXPECT_EQ(caches.find(90), "nothing");
  EXPECT_TRUE(std::filesystem::exists(running.folder()));
  EXPECT_EQ(read_file(caches.tree / "user/notes.txt"), "mine");
}

}  // namespace
}  // namespace opsmith
