#include "base/fatbin.hpp"

#include <algorithm>
#include <optional>

namespace opsmith {
namespace {

// A fat binary is this signature (its magic number, version 1 and a header of 16 bytes), the size of its entries, and
// the entries.
constexpr std::string_view kSignature{"\x50\xed\x55\xba\x01\x00\x10\x00", 8};
constexpr uint64_t kHeaderSize = 16;

struct FatbinEntry {
  uint16_t kind, version;
  uint32_t header_size;
  uint64_t payload_size;
  uint32_t unread[3];
  uint32_t capability;
  uint32_t name_at, name_size;
  uint64_t flags;
};

constexpr uint16_t kPtx = 1;
constexpr uint16_t kMachineCode = 2;
constexpr uint64_t kOneCapability = 0x100000;
constexpr uint64_t kOneFamily = 0x200000;
constexpr uint32_t kHighestCapability = 999;

char suffix_of(const FatbinEntry& entry) {
  if ((entry.flags & kOneCapability) != 0) return 'a';
  return (entry.flags & kOneFamily) != 0 ? 'f' : '\0';
}

// Nothing unless the entries fill the range exactly, which tells a fat binary from a chance match of the signature.
std::optional<std::vector<Architecture>> entries_between(BinaryReader& file, uint64_t at, uint64_t end) {
  std::vector<Architecture> found;
  while (at < end) {
    if (end - at < sizeof(FatbinEntry)) return std::nullopt;
    const auto entry = file.record<FatbinEntry>(at);
    if (entry.header_size < sizeof entry || entry.header_size > end - at) return std::nullopt;
    at += entry.header_size;
    if (entry.payload_size > end - at || entry.capability > kHighestCapability) return std::nullopt;
    at += entry.payload_size;
    if (entry.kind == kPtx || entry.kind == kMachineCode) {
      found.push_back({static_cast<int>(entry.capability), suffix_of(entry), entry.kind == kPtx});
    }
  }
  return found;
}

}  // namespace

std::vector<Architecture> gpu_code_in(BinaryReader file) {
  constexpr uint64_t kPiece = uint64_t{1} << 16;
  const uint64_t size = file.size();
  std::vector<Architecture> found;
  for (uint64_t at = 0; at + kHeaderSize <= size;) {
    const size_t match = file.bytes(at, std::min<uint64_t>(kPiece + kSignature.size() - 1, size - at)).find(kSignature);
    if (match == std::string::npos) {
      at += kPiece;
      continue;
    }
    at += match + kHeaderSize;
    if (at > size) break;
    const auto length = file.record<uint64_t>(at - sizeof(uint64_t));
    if (length > size - at) continue;
    if (const auto entries = entries_between(file, at, at + length)) {
      found.insert(found.end(), entries->begin(), entries->end());
      at += length;
    }
  }
  return found;
}

}  // namespace opsmith
