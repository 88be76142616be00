// A large file that is read in pieces. Failures throw Error with the path and the system's reason.
// It is never mapped: a mapping shows whatever is later written to its file, and raises SIGBUS past a new end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>

namespace opsmith {

// Any number of threads may read at once.
class InputFile {
 public:
  // Refuses at once what is not a plain file, such as a pipe or a device. Links are followed.
  explicit InputFile(const std::filesystem::path& file);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }  // when it was opened

  // Throws if the file ends sooner.
  void read(uint64_t offset, size_t bytes, void* to) const;

  // Whether it has been written since it was opened.
  bool has_changed() const;

 private:
  struct State;

  std::filesystem::path path_;
  uint64_t size_ = 0;
  std::unique_ptr<State> state_;
};

}  // namespace opsmith
