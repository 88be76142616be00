#include "base/pe.hpp"

#include "base/binary_reader.hpp"

namespace opsmith {
namespace {

constexpr uint64_t kHeaderPlaceAt = 0x3c;

// The signature and IMAGE_FILE_HEADER; IMAGE_SECTION_HEADER.
struct PeHeader {
  char signature[4];
  uint16_t machine, sections;
  uint32_t time, symbols_at, symbols;
  uint16_t optional_size, flags;
};

struct PeSection {
  char name[8];
  uint32_t loaded_size, address, size, at, rest[4];
};

}  // namespace

std::string read_pe_section(const std::filesystem::path& file, const std::string& name) {
  BinaryReader reader(file);
  const uint64_t header_at = reader.record<uint32_t>(kHeaderPlaceAt);
  const auto header = reader.record<PeHeader>(header_at);
  if (std::string_view(header.signature, 4) != std::string_view("PE\0\0", 4)) reader.refuse();
  const uint64_t sections_at = header_at + sizeof header + header.optional_size;
  for (uint64_t index = 0; index < header.sections; ++index) {
    const auto section = reader.record<PeSection>(sections_at + index * sizeof(PeSection));
    const std::string_view padded(section.name, sizeof section.name);
    if (padded.substr(0, padded.find('\0')) == name) return reader.bytes(section.at, section.size);
  }
  reader.refuse();
}

}  // namespace opsmith
