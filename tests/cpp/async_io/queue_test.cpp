// The queue, on files in memory that misbehave on demand.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <future>

#include "transfers.hpp"

namespace opsmith::async_io {
namespace {

struct Call {
  Mode mode;
  int64_t size;
  int64_t offset;
};

// Gives an error, or a limit on the bytes that a call moves.
using Fault = std::function<IoResult(const Call&)>;

IoResult no_fault(const Call& call) { return {.bytes = call.size}; }
IoResult error(std::errc code) { return {.error = std::make_error_code(code)}; }

// It has no lock, so TSan sees two transfers that meet in it.
class FakeFile : public File {
 public:
  FakeFile(std::string& content, Fault fault, std::string lost)
      : File("fake.bin", {1, reinterpret_cast<uintptr_t>(&content)}),
        content_(content),
        fault_(std::move(fault)),
        lost_(std::move(lost)) {}

  bool allows_direct() const override { return true; }

  std::unique_ptr<File> duplicate() const override { return std::make_unique<FakeFile>(content_, fault_, lost_); }

  IoResult transfer(Direction direction, Mode mode, std::byte* data, int64_t size, int64_t offset) override {
    const int64_t bits = reinterpret_cast<intptr_t>(data) | size | offset;
    EXPECT_TRUE(mode == Mode::kBuffered || bits % direct_alignment() == 0);
    const IoResult allowed = fault_({mode, size, offset});
    const int64_t bytes = std::min({size, allowed.bytes, std::ssize(content_) - offset});
    if (bytes <= 0) return {.error = allowed.error};
    void* stored = content_.data() + offset;
    direction == Direction::kRead ? std::memcpy(data, stored, bytes) : std::memcpy(stored, data, bytes);
    return {.bytes = bytes};
  }

  std::string close() override { return lost_; }

 private:
  std::string& content_;
  Fault fault_;
  std::string lost_;
};

std::unique_ptr<File> fake(std::string& content, Fault fault = no_fault, std::string lost = "") {
  return std::make_unique<FakeFile>(content, std::move(fault), std::move(lost));
}

int64_t pages(int64_t count) { return count * direct_alignment(); }

void expect_round_trip(const Fault& fault, int64_t size, int64_t offset, int64_t shift) {
  const std::string bytes = random_bytes(size, 1);
  std::string content(offset + size + 9, '.');
  Buffer source(bytes, shift), target(std::string(size, '?'), shift);
  Queue queue(pages(3), 4);
  queue.submit(fake(content, fault), Direction::kWrite, source.at(offset));
  queue.submit(fake(content, fault), Direction::kRead, target.at(offset));
  EXPECT_EQ(outcome(queue), "");
  EXPECT_TRUE(content == std::string(offset, '.') + bytes + std::string(9, '.'));
  EXPECT_TRUE(target.bytes() == bytes);
}

TEST(IoQueue, WholePagesGoDirectlyWhereverTheMemoryLies) {
  for (const int64_t shift : {0, 64}) {
    std::atomic<int64_t> buffered = 0;
    const auto count = [&](const Call& call) {
      if (call.mode == Mode::kBuffered) buffered += call.size;
      return no_fault(call);
    };
    expect_round_trip(count, 100 + pages(10) + 7, pages(1) - 100, shift);
    EXPECT_EQ(buffered, 2 * (100 + 7));
  }
}

TEST(IoQueue, ShortAndInterruptedCallsAreContinued) {
  std::atomic<int> calls = 0;
  const auto unruly = [&](const Call& /*call*/) {
    const int number = calls++;
    return number % 3 == 0 ? error(std::errc::interrupted) : IoResult{.bytes = number % 3 == 1 ? 1000 : pages(1)};
  };
  for (const int64_t size : {int64_t{0}, int64_t{1}, pages(1), pages(20) + 5}) {
    for (const int64_t offset : {0, 511}) expect_round_trip(unruly, size, offset, offset % 7);
  }
}

TEST(IoQueue, RefusedDirectCallsGoThroughTheCache) {
  const auto refuse = [](const Call& call) {
    return call.mode == Mode::kDirect ? error(std::errc::invalid_argument) : no_fault(call);
  };
  expect_round_trip(refuse, pages(7), 0, 0);
}

TEST(IoQueue, AFailureInAnyBlockIsReportedOnceAndSparesTheOthers) {
  const std::string bytes = random_bytes(pages(5) + 1, 2);
  Buffer source(bytes);
  Queue queue(pages(1), 3);
  for (const std::errc code : {std::errc::no_space_on_device, std::errc::io_error, std::errc::invalid_argument}) {
    for (int64_t bad = 0; bad <= 5; ++bad) {
      std::string broken(bytes.size(), '.'), sound = broken;
      const auto fault = [=](const Call& call) { return call.offset == pages(bad) ? error(code) : no_fault(call); };
      queue.submit(fake(broken, fault), Direction::kWrite, source.at(0));
      queue.submit(fake(sound), Direction::kWrite, source.at(0));
      EXPECT_EQ(outcome(queue), std::make_error_code(code).message() + ", when writing " +
                                    std::to_string(bytes.size()) + " bytes at offset 0 of fake.bin");
      EXPECT_TRUE(sound == bytes);
      EXPECT_EQ(outcome(queue), "");
    }
  }
}

TEST(IoQueue, NoProgressAndALateErrorAreFailures) {
  std::string content(99, '.');
  Buffer longer(std::string(100, '?')), shorter("x");
  Queue queue(1, 1);
  const int64_t read = queue.submit(fake(content), Direction::kRead, longer.at(0));
  const int64_t write = queue.submit(fake(content), Direction::kWrite, longer.at(0));
  queue.submit(fake(content, no_fault, "over quota"), Direction::kWrite, shorter.at(0));
  queue.submit(fake(content), Direction::kRead, shorter.at(200));
  EXPECT_TRUE(outcome(queue, read).starts_with("the file is too short, when reading 100 bytes"));
  EXPECT_TRUE(outcome(queue, write).starts_with("the drive took no bytes"));
  EXPECT_TRUE(outcome(queue).starts_with("2 transfers failed. The first: over quota"));
}

TEST(IoQueue, IndependentTransfersPassAStalledOneAndDependentOnesDoNot) {
  std::string content(pages(2), '.');
  Buffer first("1"), elsewhere("2"), second("3");
  std::promise<void> release, passed;
  Queue queue(1, 4);
  const auto stall = [released = release.get_future().share()](const Call& call) {
    released.wait();
    return no_fault(call);
  };
  const auto tell = [&](const Call& call) {
    passed.set_value();
    return no_fault(call);
  };
  const int64_t stalled = queue.submit(fake(content, stall), Direction::kWrite, first.at(0));
  queue.submit(fake(content, tell), Direction::kWrite, elsewhere.at(pages(1)));
  queue.submit(fake(content), Direction::kWrite, second.at(0));
  EXPECT_EQ(passed.get_future().wait_for(std::chrono::minutes(5)), std::future_status::ready);
  EXPECT_FALSE(queue.wait(stalled, std::chrono::milliseconds(20)));
  release.set_value();
  EXPECT_EQ(outcome(queue), "");
  EXPECT_EQ(content[0], '3');
}

// Reads and writes at random between one buffer and one file, and does the same with plain copies.
void expect_result_of_running_in_order(Queue& queue, unsigned seed) {
  const int64_t size = pages(12);
  std::string content = random_bytes(size, seed), expected_content = content;
  std::string expected_memory = random_bytes(size, seed + 100);
  Buffer memory(expected_memory);
  std::minstd_rand generator(seed + 1);
  int64_t ticket = 0;
  for (int call = 0; call < 200; ++call) {
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(generator()) % limit; };
    const int64_t length = below(pages(3)), start = below(size - length), offset = below(size - length);
    const bool reads = below(2) == 0;
    ticket = queue.submit(fake(content), reads ? Direction::kRead : Direction::kWrite,
                          {memory.at(0).data + start, length, offset});
    reads ? expected_memory.replace(start, length, expected_content, offset, length)
          : expected_content.replace(offset, length, expected_memory, start, length);
    if (call % 64 == 0) {
      EXPECT_EQ(outcome(queue, ticket), "");
    }
  }
  EXPECT_EQ(outcome(queue, ticket), "");
  EXPECT_TRUE(content == expected_content && memory.bytes() == expected_memory);
}

TEST(IoQueue, ThreadsShareOneAndEachSeesItsCallsInOrder) {
  Queue queue(pages(1), 8);
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed)
    threads.emplace_back(expect_result_of_running_in_order, std::ref(queue), seed);
  for (std::thread& thread : threads) thread.join();
}

TEST(IoQueue, DestructionFinishesWhatIsQueued) {
  const std::string bytes = random_bytes(pages(64), 3);
  std::string content(bytes.size(), '.');
  Buffer source(bytes);
  Queue(1, 2).submit(fake(content), Direction::kWrite, source.at(0));
  EXPECT_TRUE(content == bytes);
}

}  // namespace
}  // namespace opsmith::async_io
