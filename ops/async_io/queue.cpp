#include "queue.hpp"

#include <algorithm>
#include <limits>

#include "common/host_device.hpp"
#include "opsmith/error.hpp"
#include "system.hpp"

namespace opsmith::async_io {
namespace {

struct Range {
  int64_t begin;
  int64_t end;

  bool meets(const Range& other) const { return begin < other.end && other.begin < end; }
};

Range memory_range(const Extent& extent) {
  const auto address = reinterpret_cast<intptr_t>(extent.data);
  return {address, address + extent.size};
}

// In pages, since direct and buffered I/O must not meet on one. A read also depends on all that follows it: a write
// there decides whether the file is long enough.
Range page_range(const Extent& extent, Direction direction) {
  const int64_t page = direct_alignment();
  return {extent.offset / page, direction == Direction::kRead ? std::numeric_limits<int64_t>::max()
                                                              : ceil_div(extent.offset + extent.size, page)};
}

}  // namespace

Queue::Queue(int64_t block_size, int64_t depth)
    : block_size_(ceil_div(std::clamp<int64_t>(block_size, 1, kMaxBlockSize), direct_alignment()) * direct_alignment()),
      depth_(std::clamp<int64_t>(depth, 1, kMaxDepth)),
      max_transfers_(max_open_files()) {}

Queue::~Queue() {
  {
    Lock lock(mutex_);
    transfer_finished_.wait(lock, [&] { return transfers_.empty(); });
    stopping_ = true;
  }
  block_ready_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

int64_t Queue::submit(std::unique_ptr<File> file, Direction direction, Extent extent) {
  const int64_t blocks = std::max<int64_t>(ceil_div(extent.offset % direct_alignment() + extent.size, block_size_), 1);
  Lock lock(mutex_);
  transfer_finished_.wait(lock, [&] { return std::ssize(transfers_) < max_transfers_; });
  start_threads(std::min(depth_, unfinished_blocks_ + blocks));
  transfers_.push_back({last_ticket_ + 1, std::move(file), direction, extent, blocks});
  if (next_ == transfers_.end()) --next_;
  unfinished_blocks_ += blocks;
  const int64_t ticket = ++last_ticket_;
  lock.unlock();
  block_ready_.notify_one();
  return ticket;
}

bool Queue::wait(int64_t ticket, std::chrono::duration<double> timeout) {
  Lock lock(mutex_);
  ticket = std::min(ticket, last_ticket_);
  const auto are_finished = [&] { return transfers_.empty() || transfers_.front().ticket > ticket; };
  if (!transfer_finished_.wait_for(lock, timeout, are_finished)) return false;
  const auto count = std::distance(failures_.begin(), failures_.upper_bound(ticket));
  if (count == 0) return true;
  const std::string& first = failures_.begin()->second;
  if (count == 1) throw OpError(OPSMITH_FAILED, first.c_str());
  throw OpError(OPSMITH_FAILED, count, " transfers failed. The first: ", first.c_str());
}

void Queue::forget_failures(int64_t ticket) {
  const Lock lock(mutex_);
  failures_.erase(failures_.begin(), failures_.upper_bound(ticket));
}

bool Queue::conflict(const Transfer& earlier, const Transfer& later) {
  const auto either = [&](Direction direction) {
    return earlier.direction == direction || later.direction == direction;
  };
  if (either(Direction::kRead) && memory_range(earlier.extent).meets(memory_range(later.extent))) return true;
  return either(Direction::kWrite) && earlier.file->id() == later.file->id() &&
         page_range(earlier.extent, earlier.direction).meets(page_range(later.extent, later.direction));
}

void Queue::start_threads(int64_t wanted) {
  try {
    while (std::ssize(threads_) < wanted) threads_.emplace_back([this] { work(); });
  } catch (const std::system_error& error) {
    // Under a limit on threads, fewer will do.
    if (threads_.empty()) throw OpError(OPSMITH_FAILED, "cannot start a thread: ", error.what());
  }
}

bool Queue::has_ready_block() const {
  if (next_ == transfers_.end() || next_->is_preallocating) return false;
  return next_->taken > 0 || std::none_of(transfers_.begin(), Transfers::const_iterator(next_),
                                          [&](const Transfer& earlier) { return conflict(earlier, *next_); });
}

// Blocks meet at page boundaries of the file.
Extent Queue::block_of(const Extent& extent, int64_t index) const {
  const int64_t start = index * block_size_ - extent.offset % direct_alignment();
  const int64_t begin = std::max<int64_t>(start, 0);
  return {extent.data + begin, std::min(start + block_size_, extent.size) - begin, extent.offset + begin};
}

void Queue::work() {
  block_signals_in_this_thread();
  BlockMover mover;
  Lock lock(mutex_);
  while (true) {
    block_ready_.wait(lock, [&] { return stopping_ || has_ready_block(); });
    if (stopping_) return;
    run_next_block(lock, mover);
  }
}

void Queue::run_next_block(Lock& lock, BlockMover& mover) {
  const auto transfer = next_;
  if (transfer->direction == Direction::kWrite && transfer->taken == 0 && transfer->blocks > 1) {
    transfer->is_preallocating = true;
    lock.unlock();
    transfer->file->preallocate(transfer->extent.offset, transfer->extent.size);
    lock.lock();
    transfer->is_preallocating = false;
  }
  const Extent block = block_of(transfer->extent, transfer->taken);
  ++transfer->running;
  if (++transfer->taken == transfer->blocks) ++next_;
  // Each thread wakes the next, so no more wake than have work.
  const bool has_more = has_ready_block();
  const bool has_failed = !transfer->failure.empty();
  lock.unlock();
  if (has_more) block_ready_.notify_one();
  std::string failure = has_failed ? "" : mover.move(*transfer->file, transfer->direction, block);
  lock.lock();
  if (transfer->failure.empty()) transfer->failure = std::move(failure);
  --unfinished_blocks_;
  if (--transfer->running == 0 && transfer->taken == transfer->blocks) finish(lock, transfer);
}

void Queue::finish(Lock& lock, Transfers::iterator transfer) {
  lock.unlock();
  const std::string lost = transfer->file->close();
  lock.lock();
  if (const std::string& reason = transfer->failure.empty() ? lost : transfer->failure; !reason.empty()) {
    failures_[transfer->ticket] = reason +
                                  (transfer->direction == Direction::kRead ? ", when reading " : ", when writing ") +
                                  std::to_string(transfer->extent.size) + " bytes at offset " +
                                  std::to_string(transfer->extent.offset) + " of " + transfer->file->name();
  }
  transfers_.erase(transfer);
  transfer_finished_.notify_all();
}

}  // namespace opsmith::async_io
