// Pieces of a file that may be large, cut short or damaged.
#pragma once

#include <cstdint>
#include <cstring>
#include <fstream>

#include "os/error.hpp"
#include "os/text.hpp"

namespace opsmith {

class BinaryReader {
 public:
  explicit BinaryReader(const std::filesystem::path& file) : name_(to_utf8(file)), stream_(file, std::ios::binary) {
    std::error_code error;
    size_ = std::filesystem::file_size(file, error);
    if (error || !stream_) throw Error("cannot read " + name_);
  }

  [[noreturn]] void refuse() const { throw Error(name_ + " is cut short or damaged"); }

  std::string bytes(uint64_t at, uint64_t count) {
    if (at > size_ || count > size_ - at) refuse();
    std::string content(count, '\0');
    stream_.seekg(static_cast<std::streamoff>(at));
    if (!stream_.read(content.data(), static_cast<std::streamsize>(count))) refuse();
    return content;
  }

  template <class Record>
  Record record(uint64_t at) {
    Record value{};
    std::memcpy(&value, bytes(at, sizeof value).data(), sizeof value);
    return value;
  }

 private:
  std::string name_;
  std::ifstream stream_;
  uint64_t size_ = 0;
};

}  // namespace opsmith
