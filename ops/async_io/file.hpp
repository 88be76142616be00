// An open file, as the queue sees it. It is an interface so that tests can inject short and failing transfers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

namespace opsmith::async_io {

enum class Direction { kRead, kWrite };

// Direct I/O bypasses the page cache. Its address, size and offset are multiples of direct_alignment().
enum class Mode { kDirect, kBuffered };

// Equal for two names of one file.
struct FileId {
  uint64_t volume = 0;
  uint64_t index = 0;

  bool operator==(const FileId&) const = default;
};

// A read at the end of the file moves no bytes, and has no error.
struct IoResult {
  int64_t bytes = 0;
  std::error_code error{};
};

class File {
 public:
  File(std::string name, FileId id) : name_(std::move(name)), id_(id) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  virtual ~File() = default;

  const std::string& name() const { return name_; }
  FileId id() const { return id_; }

  virtual bool allows_direct() const = 0;

  // The same file, whatever has become of its name, to be closed apart from this one. Throws OpError.
  virtual std::unique_ptr<File> duplicate() const = 0;

  // One system call, which may move fewer bytes than `size`. Several threads call it at once.
  virtual IoResult transfer(Direction direction, Mode mode, std::byte* data, int64_t size, int64_t offset) = 0;

  // A hint that this range is about to be written.
  virtual void preallocate(int64_t /*offset*/, int64_t /*size*/) {}

  // Says why what was written is lost, if it is: a network file system may tell only now. Else empty.
  virtual std::string close() = 0;

 private:
  std::string name_;
  FileId id_;
};

}  // namespace opsmith::async_io
