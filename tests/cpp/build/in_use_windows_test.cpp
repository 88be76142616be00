#include "build/cache.hpp"
#include "os/library.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

class LoadedEntry : public testing::Test {
 protected:
  std::filesystem::path cache() const { return tree_ / ("cäche " + std::string(200, 'x')); }
  Entry publish() const { return SlotWriter(cache(), slot_, {}).publish(NEEDED_DLL, {}); }
  std::optional<Entry> find() const { return find_entry({cache()}, slot_, {}, 0); }

 private:
  Tree tree_;
  Slot slot_{"x", Backend::kCpu, "key"};
};

TEST_F(LoadedEntry, IsKeptWhenTheSameIsPublished) {
  const Entry entry = publish();
  const Library loaded(entry.library);
  EXPECT_EQ(publish().library, entry.library);
  EXPECT_EQ(list_entries(cache()).size(), 1U);
}

TEST_F(LoadedEntry, IfDamagedGetsASoundOneBesideIt) {
  const Entry entry = publish();
  {
    const Library loaded(entry.library);
    write_file(entry.library.parent_path() / "entry.json", "{");
    const Entry sound = publish();
    EXPECT_NE(sound.library, entry.library);
    EXPECT_EQ(find().value().library, sound.library);
    EXPECT_EQ(publish().library, sound.library);
    EXPECT_EQ(reinterpret_cast<int (*)()>(loaded.symbol("six"))(), 6);
  }
  EXPECT_EQ(clean_cache(cache()).libraries, 1U);
  EXPECT_TRUE(list_folder(cache() / "ops-v1").empty());
}

TEST_F(LoadedEntry, StaysWholeWhenTheCacheIsCleaned) {
  {
    const Library loaded(publish().library);
    const Cleaned cleaned = clean_cache(cache());
    EXPECT_EQ(cleaned.libraries, 0U);
    EXPECT_EQ(cleaned.in_use, 1U);
    EXPECT_TRUE(find());
  }
  const Cleaned cleaned = clean_cache(cache());
  EXPECT_EQ(cleaned.libraries, 1U);
  EXPECT_EQ(cleaned.in_use, 0U);
  EXPECT_TRUE(list_folder(cache() / "ops-v1").empty());
}

}  // namespace
}  // namespace opsmith
