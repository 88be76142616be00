// Pieces of a binary that may be large, cut short or damaged.
#pragma once

#include <cstdint>
#include <cstring>
#include <fstream>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith {

// Throws Error for a piece that lies past the end. Records are little-endian, as every supported processor is.
class BinaryReader {
 public:
  explicit BinaryReader(const std::filesystem::path& file) : name_(to_utf8(file)), stream_(file, std::ios::binary) {
    std::error_code error;
    size_ = std::filesystem::file_size(file, error);
    if (error || !stream_) throw Error("cannot read " + name_);
  }

  // For a file that is in memory already. `content` must outlive the reader.
  BinaryReader(std::string name, std::string_view content)
      : name_(std::move(name)), content_(content), size_(content.size()) {}

  uint64_t size() const { return size_; }

  [[noreturn]] void refuse() const { throw Error(name_ + " is cut short or damaged"); }

  std::string bytes(uint64_t at, uint64_t count) {
    if (at > size_ || count > size_ - at) refuse();
    if (!stream_.is_open()) return std::string(content_.substr(at, count));
    std::string piece(count, '\0');
    stream_.seekg(static_cast<std::streamoff>(at));
    if (!stream_.read(piece.data(), static_cast<std::streamsize>(count))) refuse();
    return piece;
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
  std::string_view content_;
  uint64_t size_ = 0;
};

}  // namespace opsmith
