#include "runtime/memory.hpp"

#include <gtest/gtest.h>

#include <cstdint>
#include <numeric>
#include <thread>
#include <vector>

#include "error_message.hpp"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

namespace opsmith::runtime {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

std::vector<int32_t> counting_from(int32_t first, size_t bytes) {
  std::vector<int32_t> values(bytes / sizeof(int32_t));
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::vector<int32_t> read_back(const Stream& stream, const std::byte* start, size_t bytes) {
  std::vector<int32_t> values(bytes / sizeof(int32_t));
  stream.copy(values.data(), start, bytes);
  stream.wait();
  return values;
}

template <class Action>
int32_t status_of(Action action) {
  try {
    action();
  } catch (const CallError& error) {
    return error.status();
  }
  return OPSMITH_OK;
}

// Has the default arena, and refuses any buffer over a limit.
class LimitedAllocator : public Allocator {
 public:
  LimitedAllocator(Allocator& source, size_t limit) : source_(source), limit_(limit) {}

  Buffer allocate(size_t bytes) override {
    if (bytes > limit_) throw CallError(OPSMITH_OUT_OF_MEMORY, "over the limit");
    return source_.allocate(bytes);
  }
  Buffer allocate_host(size_t bytes) override { return source_.allocate_host(bytes); }
  size_t available() override { return limit_; }

 private:
  Allocator& source_;
  size_t limit_;
};

// The parameter is the type of the device.
class MemoryOn : public testing::TestWithParam<int32_t> {
 protected:
  void SetUp() override {
    try {
      allocator_ = system_allocator(device());
    } catch (const Error& error) {
      if (GetParam() == OPSMITH_DEVICE_CPU) throw;
      GTEST_SKIP() << "needs a GPU: " << error.what();
    }
  }

  static OpsmithDevice device() { return {GetParam(), 0}; }
  Allocator& allocator() { return *allocator_; }
  void drop_allocator() { allocator_.reset(); }

 private:
  std::shared_ptr<Allocator> allocator_;
};

TEST_P(MemoryOn, BuffersAreAligned) {
  for (const size_t bytes : {size_t{0}, size_t{1}, size_t{1000}, 3 * kMebibyte + 1}) {
    for (const Buffer& buffer : {allocator().allocate(bytes), allocator().allocate_host(bytes)}) {
      EXPECT_NE(buffer, nullptr);
      EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % kBufferAlignment, 0);
    }
  }
}

TEST_P(MemoryOn, CopiesGoEveryWayInOrder) {
  const std::vector<int32_t> values = counting_from(7, kMebibyte);
  const Stream stream(device());
  const Buffer first = allocator().allocate(kMebibyte);
  const Buffer second = allocator().allocate(kMebibyte);
  const Buffer host = allocator().allocate_host(kMebibyte);
  stream.copy(first.get(), values.data(), kMebibyte);
  Stream(device(), stream.handle()).copy(second.get(), first.get(), kMebibyte);
  stream.copy(host.get(), second.get(), kMebibyte);
  stream.record().wait();
  EXPECT_EQ(read_back(Stream(kCpu), host.get(), kMebibyte), values);
}

TEST_P(MemoryOn, ABufferOutlivesItsAllocatorAndItsThread) {
  const std::vector<int32_t> values = counting_from(1, 64);
  Buffer buffer;
  std::thread([&] {
    buffer = allocator().allocate(64);
    const Stream stream(device());
    stream.copy(buffer.get(), values.data(), 64);
    stream.wait();
  }).join();
  drop_allocator();
  EXPECT_EQ(read_back(Stream(device()), buffer.get(), 64), values);
}

TEST_P(MemoryOn, AnArenaGrowsInPlace) {
  constexpr size_t kPiece = kMebibyte + 4;
  const std::vector<int32_t> values = counting_from(0, 5 * kPiece);
  Stream stream(device());
  const auto arena = allocator().reserve(5 * kPiece);
  std::byte* start = arena->grow(1, stream);
  for (size_t done = 0; done < 5 * kPiece; done += kPiece) {
    ASSERT_EQ(arena->grow(done + kPiece, stream), start);
    stream.copy(start + done, &values[done / 4], kPiece);
  }
  EXPECT_EQ(status_of([&] { arena->grow(5 * kPiece + 1, stream); }), OPSMITH_OUT_OF_MEMORY);
  EXPECT_EQ(read_back(stream, start, 5 * kPiece), values);
}

TEST_P(MemoryOn, AnArenaSurvivesRunningOut) {
  const size_t too_much = 2 * allocator().available();
  const std::vector<int32_t> values = counting_from(3, 64);
  Stream stream(device());
  const auto arena = allocator().reserve(too_much);
  stream.copy(arena->grow(64, stream), values.data(), 64);
  EXPECT_TRUE(fails_saying("out of memory on " + device_name(device()), [&] { arena->grow(too_much, stream); }));
  EXPECT_EQ(read_back(stream, arena->grow(4 * kMebibyte, stream), 64), values);
}

TEST_P(MemoryOn, AnImpossibleBufferIsRefused) {
  EXPECT_EQ(status_of([&] { allocator().allocate(size_t{1} << 60); }), OPSMITH_OUT_OF_MEMORY);
}

TEST_P(MemoryOn, AnArenaWorksWhereItsAddressesCannotBeReserved) {
  const std::vector<int32_t> values = counting_from(5, 64);
  Stream stream(device());
  const auto arena = allocator().reserve(size_t{1} << 60);
  stream.copy(arena->grow(64, stream), values.data(), 64);
  EXPECT_EQ(read_back(stream, arena->grow(kMebibyte, stream), 64), values);
}

TEST_P(MemoryOn, TheDefaultArenaTakesSpareRoomOnlyIfItCan) {
  LimitedAllocator limited(allocator(), 1600);
  const std::vector<int32_t> values = counting_from(9, 1000);
  Stream stream(device());
  const auto arena = limited.reserve(kMebibyte);
  stream.copy(arena->grow(1000, stream), values.data(), 1000);
  const std::byte* roomy = arena->grow(1001, stream);
  EXPECT_EQ(arena->grow(1500, stream), roomy);
  const std::byte* full = arena->grow(1600, stream);
  EXPECT_EQ(status_of([&] { arena->grow(1601, stream); }), OPSMITH_OUT_OF_MEMORY);
  EXPECT_EQ(arena->grow(1600, stream), full);
  EXPECT_EQ(read_back(stream, full, 1000), values);
}

INSTANTIATE_TEST_SUITE_P(Devices, MemoryOn, testing::Values(OPSMITH_DEVICE_CPU, OPSMITH_DEVICE_CUDA),
                         [](const auto& test) { return test.param == OPSMITH_DEVICE_CPU ? "Cpu" : "Gpu"; });

}  // namespace
}  // namespace opsmith::runtime
