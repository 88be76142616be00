// The op's functions. docs/async-io.md describes them.
#include "opsmith/op.hpp"

#include <algorithm>

#include "queue.hpp"
#include "system.hpp"

namespace opsmith::async_io {
namespace {

class QueueHandle : public Handle {
 public:
  QueueHandle(int64_t block_size, int64_t depth) : queue_(new Queue(block_size, depth)) {}

  // A forked child has the queue but not its threads, so it can neither use it nor wait for them to end.
  ~QueueHandle() override {
    if (process_id() == owner_) delete queue_;
  }

  Queue& queue() const {
    require(process_id() == owner_, "the handle belongs to the process that this one was forked from\n",
            "  fix: make a new one in this process");
    return *queue_;
  }

 private:
  Queue* queue_;
  int64_t owner_ = process_id();
};

struct FileHandle : Handle {
  FileHandle(const char* path, Direction chosen) : file(open_file(path, chosen)), direction(chosen) {}

  std::unique_ptr<File> file;
  Direction direction;
};

Extent extent_of(const Tensor& buffer, int64_t offset) {
  // Far beyond any file, and far enough from 2^63 that no sum overflows.
  require(offset >= 0 && offset <= int64_t{1} << 62, "offset must be from 0 to 2^62, but is ", offset);
  return {buffer.is_contiguous().data<std::byte>(), buffer.count() * size_of(buffer.type()), offset};
}

QueueHandle* make_queue(const Context& /*context*/, int64_t block_size, int64_t depth) {
  require(block_size >= 1 && depth >= 1, "block_size and depth must be 1 or more, but are ", block_size, " and ",
          depth);
  return new QueueHandle(block_size, depth);
}

template <Direction Chosen>
int64_t submit(const Context& /*context*/, const QueueHandle& handle, const Tensor& buffer, const char* path,
               int64_t offset) {
  // Before a write creates the file.
  Queue& queue = handle.queue();
  const Extent extent = extent_of(buffer, offset);
  return queue.submit(open_file(path, Chosen, (extent.size | offset) % direct_alignment() == 0), Chosen, extent);
}

FileHandle* open(const Context& /*context*/, const char* path, bool writes) {
  return new FileHandle(path, writes ? Direction::kWrite : Direction::kRead);
}

int64_t transfer(const Context& /*context*/, const QueueHandle& handle, const Tensor& buffer, const FileHandle& opened,
                 int64_t offset) {
  return handle.queue().submit(opened.file->duplicate(), opened.direction, extent_of(buffer, offset));
}

int64_t write_descriptor(const Context& /*context*/, const QueueHandle& handle, const Tensor& buffer,
                         int64_t descriptor, int64_t offset) {
  return handle.queue().submit(borrow_file(descriptor), Direction::kWrite, extent_of(buffer, offset));
}

bool wait(const Context& /*context*/, const QueueHandle& handle, int64_t ticket, double seconds) {
  constexpr double kYear = 365.0 * 24 * 3600;
  require(seconds >= 0, "seconds must not be negative, but is ", seconds);
  return handle.queue().wait(ticket, std::chrono::duration<double>(std::min(seconds, kYear)));
}

void forget_failures(const Context& /*context*/, const QueueHandle& handle, int64_t ticket) {
  handle.queue().forget_failures(ticket);
}

bool lock(const Context& /*context*/, const Tensor& buffer) {
  const Extent extent = extent_of(buffer, 0);
  return lock_memory(extent.data, extent.size);
}

void unlock(const Context& /*context*/, const Tensor& buffer) {
  const Extent extent = extent_of(buffer, 0);
  unlock_memory(extent.data, extent.size);
}

}  // namespace
}  // namespace opsmith::async_io

namespace aio = opsmith::async_io;

OPSMITH_OP(opsmith::function<aio::make_queue>("make_queue", "(int block_size, int depth) -> Handle"),
           opsmith::function<aio::submit<aio::Direction::kRead>>(
               "read", "(Handle queue, Tensor! buffer, str path, int offset) -> int"),
           opsmith::function<aio::submit<aio::Direction::kWrite>>(
               "write", "(Handle queue, Tensor buffer, str path, int offset) -> int"),
           opsmith::function<aio::open>("open", "(str path, bool writes) -> Handle"),
           opsmith::function<aio::transfer>("transfer",
                                            "(Handle queue, Tensor! buffer, Handle file, int offset) -> int"),
           opsmith::function<aio::write_descriptor>("write_descriptor",
                                                    "(Handle queue, Tensor buffer, int descriptor, int offset) -> int"),
           opsmith::function<aio::wait>("wait", "(Handle queue, int ticket, float seconds) -> bool"),
           opsmith::function<aio::forget_failures>("forget_failures", "(Handle queue, int ticket)"),
           opsmith::function<aio::lock>("lock", "(Tensor buffer) -> bool"),
           opsmith::function<aio::unlock>("unlock", "(Tensor buffer)"))
