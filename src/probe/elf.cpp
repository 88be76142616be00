#include "probe/elf.hpp"

#include "probe/binary_reader.hpp"

namespace opsmith {
namespace {

// Elf64_Ehdr and Elf64_Shdr.
struct FileHeader {
  char identity[16];
  uint16_t type, machine;
  uint32_t version;
  uint64_t entry, segments_at, sections_at;
  uint32_t flags;
  uint16_t size, segment_size, segments, section_size, sections, names_section;
};

struct SectionHeader {
  uint32_t name, type;
  uint64_t flags, address, at, size;
  uint32_t link, info;
  uint64_t alignment, entry_size;
};

}  // namespace

std::string read_elf_section(const std::filesystem::path& file, const std::string& name) {
  BinaryReader reader(file);
  const auto header = reader.record<FileHeader>(0);
  if (std::string_view(header.identity, 6) != "\177ELF\2\1") reader.refuse();
  const auto section = [&](uint64_t index) {
    return reader.record<SectionHeader>(header.sections_at + index * header.section_size);
  };
  const SectionHeader names_header = section(header.names_section);
  const std::string names = reader.bytes(names_header.at, names_header.size);
  for (uint64_t index = 0; index < header.sections; ++index) {
    const SectionHeader next = section(index);
    if (next.name < names.size() && name == names.c_str() + next.name) return reader.bytes(next.at, next.size);
  }
  reader.refuse();
}

}  // namespace opsmith
