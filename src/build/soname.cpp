#include "build/soname.hpp"

#include <cstdint>

namespace opsmith {
namespace {

// From the System V ABI: where fields lie in the file's header, a section's header and a dynamic entry.
constexpr uint64_t kSectionsAt = 0x28;
constexpr uint64_t kSectionCountAt = 0x3c;
constexpr uint64_t kSectionSize = 64;
constexpr uint64_t kTypeAt = 4;
constexpr uint64_t kOffsetAt = 24;
constexpr uint64_t kLinkAt = 40;
constexpr uint64_t kEntrySize = 16;
constexpr uint64_t kValueAt = 8;

constexpr uint64_t kDynamicType = 6;
constexpr uint64_t kNeededTag = 1;
constexpr uint64_t kSonameTag = 14;

// Little-endian. Zero beyond the end, which also ends every list.
uint64_t number_at(std::string_view bytes, uint64_t offset, size_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) return 0;
  uint64_t number = 0;
  while (size > 0) number = number << 8 | static_cast<unsigned char>(bytes[offset + --size]);
  return number;
}

std::vector<std::string> names_tagged(std::string_view library, uint64_t tag) {
  if (!library.starts_with("\177ELF\2\1")) return {};
  const uint64_t sections = number_at(library, kSectionsAt, 8);
  for (uint64_t index = 0; index < number_at(library, kSectionCountAt, 2); ++index) {
    const uint64_t section = sections + index * kSectionSize;
    if (number_at(library, section + kTypeAt, 4) != kDynamicType) continue;
    const uint64_t strings = sections + number_at(library, section + kLinkAt, 4) * kSectionSize;
    std::vector<std::string> names;
    for (uint64_t entry = number_at(library, section + kOffsetAt, 8); number_at(library, entry, 8) != 0;
         entry += kEntrySize) {
      if (number_at(library, entry, 8) != tag) continue;
      const uint64_t name = number_at(library, strings + kOffsetAt, 8) + number_at(library, entry + kValueAt, 8);
      if (name < library.size()) names.emplace_back(library.substr(name, library.find('\0', name) - name));
    }
    return names;
  }
  return {};
}

}  // namespace

std::string soname_of(std::string_view library) {
  const std::vector<std::string> names = names_tagged(library, kSonameTag);
  return names.empty() ? "" : names[0];
}

std::vector<std::string> libraries_needed_by(std::string_view library) { return names_tagged(library, kNeededTag); }

}  // namespace opsmith
