// Pieces of a binary file. What lies past its end is missing from bytes, and zero in a record.
#pragma once

#include <cstdint>
#include <cstring>
#include <fstream>
#include <string>

namespace opsmith {

inline std::string bytes_at(std::ifstream& file, uint64_t at, size_t most) {
  std::string bytes(most, '\0');
  file.clear();
  file.seekg(static_cast<std::streamoff>(at));
  file.read(bytes.data(), static_cast<std::streamsize>(most));
  bytes.resize(static_cast<size_t>(file.gcount()));
  return bytes;
}

template <class Record>
Record record_at(std::ifstream& file, uint64_t at) {
  Record record{};
  const std::string bytes = bytes_at(file, at, sizeof record);
  std::memcpy(&record, bytes.data(), bytes.size());
  return record;
}

}  // namespace opsmith
