// The queue, on real files.
#include <fcntl.h>

#ifdef _WIN32
#include <io.h>
#else
#include <unistd.h>
#endif

#include "support.hpp"
#include "transfers.hpp"

namespace opsmith::async_io {
namespace {

class IoFiles : public testing::Test {
 protected:
  std::string path(const std::string& name) const {
    const std::u8string utf8 = (tree / name).u8string();
    return {utf8.begin(), utf8.end()};
  }

  void submit(const std::string& name, Direction direction, Extent extent) {
    queue.submit(open_file(path(name).c_str(), direction, (extent.size | extent.offset) % 4096 == 0), direction,
                 extent);
  }

  std::unique_ptr<File> borrow(const std::string& name, int flags) const {
    const int descriptor = open(path(name).c_str(), flags);
    const std::unique_ptr<const int, decltype([](const int* number) { close(*number); })> closer(&descriptor);
#ifdef _WIN32
    return borrow_file(_get_osfhandle(descriptor));
#else
    return borrow_file(descriptor);
#endif
  }

  Tree tree;
  Queue queue{1 << 16, 4};
};

TEST_F(IoFiles, AnySizeOffsetAndAddressMakesTheRoundTrip) {
  for (const int64_t size : {0, 1, 4096, 5120, (1 << 18) + 3}) {
    for (const int64_t offset : {0, 1000}) {
      const std::string name = "é 日本 " + std::to_string(size + offset), bytes = random_bytes(size, 4);
      Buffer source(bytes, offset % 64), target(std::string(size, '?'), size % 3);
      submit(name, Direction::kWrite, source.at(offset));
      submit(name, Direction::kRead, target.at(offset));
      EXPECT_EQ(outcome(queue), "");
      EXPECT_TRUE(read_file(tree / name) == std::string(size > 0 ? offset : 0, '\0') + bytes);
      EXPECT_TRUE(target.bytes() == bytes);
    }
  }
}

TEST_F(IoFiles, AWriteKeepsTheRestOfTheFile) {
  tree.write("old", "0123456789");
  Buffer source("abc");
  submit("old", Direction::kWrite, source.at(2));
  queue.submit(borrow("old", O_WRONLY), Direction::kWrite, source.at(6));
  EXPECT_EQ(outcome(queue), "");
  EXPECT_EQ(read_file(tree / "old"), "01abc5abc9");
}

TEST_F(IoFiles, TwoNamesOfAFileHaveOneId) {
  tree.write("folder/one", "");
  tree.write("other", "");
  const auto id = [&](const char* name) { return open_file(path(name).c_str(), Direction::kRead)->id(); };
  EXPECT_TRUE(id("folder/one") == id("folder/../folder/one"));
  EXPECT_FALSE(id("folder/one") == id("other"));
}

TEST_F(IoFiles, FailuresNameTheFile) {
  Buffer buffer(std::string(8192, '?'));
  for (const size_t size : {0, 4096, 8191}) {
    tree.write("short", std::string(size, '.'));
    submit("short", Direction::kRead, buffer.at(0));
    EXPECT_EQ(outcome(queue), "the file is too short, when reading 8192 bytes at offset 0 of " + path("short"));
  }
  EXPECT_TRUE(failure_of([&] { submit("absent", Direction::kRead, buffer.at(0)); }).ends_with(path("absent")));
  EXPECT_TRUE(failure_of([&] { submit("gone/new", Direction::kWrite, buffer.at(0)); }).ends_with(path("gone/new")));
  EXPECT_TRUE(failure_of([&] { borrow("short", O_RDONLY); }).starts_with("the file must be open for writing"));
  EXPECT_TRUE(failure_of([&] { borrow_file(1 << 30); }).ends_with("1073741824"));
}

TEST_F(IoFiles, NoWriteIsLostWithADeletedFile) {
  Buffer source("abc");
  std::unique_ptr<File> file = open_file(path("doomed").c_str(), Direction::kWrite);
  std::error_code refusal;
  std::filesystem::remove(tree / "doomed", refusal);
  queue.submit(std::move(file), Direction::kWrite, source.at(0));
#ifdef _WIN32
  EXPECT_TRUE(refusal && outcome(queue).empty() && read_file(tree / "doomed") == "abc");
#else
  EXPECT_EQ(outcome(queue), "the file was deleted, when writing 3 bytes at offset 0 of " + path("doomed"));
#endif
}

}  // namespace
}  // namespace opsmith::async_io
