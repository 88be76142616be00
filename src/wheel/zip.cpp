#include "wheel/zip.hpp"

#include <array>
#include <cstdint>
#include <string_view>

#include "base/error.hpp"

namespace opsmith {
namespace {

// From PKWARE's APPNOTE, section 4.3.
constexpr uint64_t kVersion = 20;
constexpr uint64_t kMadeOnUnix = 0x300;
constexpr uint64_t kUtf8Names = 0x800;
constexpr uint64_t kStored = 0;
constexpr uint64_t kFirstDay = 0x21;
constexpr uint64_t kPlainFile = 0100644;
constexpr uint64_t kProgram = 0100755;

constexpr std::array<uint32_t, 256> crc_table() {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0xedb88320 : 0);
    table[byte] = crc;
  }
  return table;
}

uint32_t crc32(std::string_view bytes) {
  static constexpr std::array<uint32_t, 256> kTable = crc_table();
  uint32_t crc = 0xffffffff;
  for (const char byte : bytes) crc = (crc >> 8) ^ kTable[(crc ^ static_cast<unsigned char>(byte)) & 0xff];
  return ~crc;
}

// Little-endian. A field of all ones would send readers to a ZIP64 record.
std::string field(uint64_t value, int size) {
  if (value >= (uint64_t{1} << (8 * size)) - 1) {
    throw Error("the wheel would exceed 4 GiB or 65,534 files\n  fix: use --no-sources, or fewer architectures");
  }
  std::string bytes;
  for (int at = 0; at < size; ++at) bytes += static_cast<char>(value >> (8 * at) & 0xff);
  return bytes;
}

// What a member's own header and its row in the directory both say.
std::string description_of(const Member& member) {
  const uint32_t crc = crc32(member.content);
  std::string bytes = field(kVersion, 2) + field(kUtf8Names, 2) + field(kStored, 2) + field(0, 2) + field(kFirstDay, 2);
  for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(crc >> shift & 0xff);
  const std::string size = field(member.content.size(), 4);
  return bytes + size + size + field(member.name.size(), 2) + field(0, 2);
}

}  // namespace

std::string zip_archive(const std::vector<Member>& members) {
  std::string archive;
  std::string directory;
  for (const Member& member : members) {
    const std::string description = description_of(member);
    directory.append("PK\1\2").append(field(kMadeOnUnix | kVersion, 2)).append(description);
    directory.append(6, '\0');  // no comment, the first disk, not text
    directory.append(field((member.executable ? kProgram : kPlainFile) << 16, 4));
    directory.append(field(archive.size(), 4)).append(member.name);
    archive.append("PK\3\4").append(description).append(member.name).append(member.content);
  }
  const std::string count = field(members.size(), 2);
  const std::string end =
      "PK\5\6" + field(0, 4) + count + count + field(directory.size(), 4) + field(archive.size(), 4) + field(0, 2);
  archive.append(directory).append(end);
  return archive;
}

}  // namespace opsmith
