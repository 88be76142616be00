// Transfers between memory and files, run by a pool of threads that each make one blocking call at a time.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "block.hpp"

namespace opsmith::async_io {

// A transfer is cut into blocks, and up to `depth` blocks are in flight, of one transfer or of many. The result is that
// of running the transfers in order: one that touches what an earlier one changes, or changes what that one touches,
// waits for it. Any number of threads may use a queue.
class Queue {
 public:
  static constexpr int64_t kMaxDepth = 128;
  static constexpr int64_t kMaxBlockSize = int64_t{1} << 28;

  // Both are hints, and at least 1.
  Queue(int64_t block_size, int64_t depth);
  // Finishes what is queued.
  ~Queue();

  // Returns a ticket; they count from 1. The memory must stay until the transfer is finished. Blocks while
  // max_open_files() transfers are unfinished.
  int64_t submit(std::unique_ptr<File> file, Direction direction, Extent extent);

  // False if some transfer up to `ticket` is unfinished after the timeout. Once all are finished, throws OpError for
  // the first of them that failed. A later ticket than any stands for the last.
  bool wait(int64_t ticket, std::chrono::duration<double> timeout);

  // Of the transfers up to `ticket`. Until then `wait` repeats them, so a caller that is interrupted loses none.
  void forget_failures(int64_t ticket);

 private:
  struct Transfer {
    int64_t ticket;
    std::unique_ptr<File> file;
    Direction direction;
    Extent extent;
    int64_t blocks;
    int64_t taken = 0;    // blocks that a thread has started
    int64_t running = 0;  // and has not finished
    bool is_preallocating = false;
    std::string failure{};
  };
  using Transfers = std::list<Transfer>;
  using Lock = std::unique_lock<std::mutex>;

  static bool conflict(const Transfer& earlier, const Transfer& later);
  void start_threads(int64_t wanted);
  bool has_ready_block() const;
  Extent block_of(const Extent& extent, int64_t index) const;
  void work();
  void run_next_block(Lock& lock, BlockMover& mover);
  void finish(Lock& lock, Transfers::iterator transfer);

  const int64_t block_size_;
  const int64_t depth_;
  const int64_t max_transfers_;

  std::mutex mutex_;
  std::condition_variable block_ready_;
  std::condition_variable transfer_finished_;
  Transfers transfers_;                          // unfinished, by ticket
  Transfers::iterator next_ = transfers_.end();  // the first that has a block left to take
  std::map<int64_t, std::string> failures_;      // by ticket
  int64_t last_ticket_ = 0;
  int64_t unfinished_blocks_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace opsmith::async_io
