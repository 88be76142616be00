#include "base/elf.hpp"

namespace opsmith {
namespace {

// Elf64_Ehdr, Elf64_Shdr and Elf64_Dyn, from the System V ABI.
struct ElfHeader {
  char identity[16];
  uint16_t type, machine;
  uint32_t version;
  uint64_t entry, segments_at, sections_at;
  uint32_t flags;
  uint16_t size, segment_size, segments, section_size, sections, names_section;
};

struct ElfSection {
  uint32_t name, type;
  uint64_t flags, address, at, size;
  uint32_t link, info;
  uint64_t alignment, entry_size;
};

struct DynamicEntry {
  uint64_t tag, value;
};

constexpr uint64_t kNeededTag = 1;
constexpr uint64_t kSonameTag = 14;
constexpr uint64_t kRpathTag = 15;
constexpr uint64_t kRunpathTag = 29;

class ElfFile {
 public:
  explicit ElfFile(BinaryReader& reader) : reader_(reader), header_(reader.record<ElfHeader>(0)) {
    if (std::string_view(header_.identity, 6) != "\177ELF\2\1") reader_.refuse();
  }

  ElfSection section(uint64_t index) const {
    return reader_.record<ElfSection>(header_.sections_at + index * header_.section_size);
  }

  ElfSection section(const std::string& name) const {
    const std::string names = content(section(header_.names_section));
    for (uint64_t index = 0; index < header_.sections; ++index) {
      const ElfSection next = section(index);
      if (next.name < names.size() && name == names.c_str() + next.name) return next;
    }
    reader_.refuse();
  }

  std::string content(const ElfSection& section) const { return reader_.bytes(section.at, section.size); }

 private:
  BinaryReader& reader_;
  ElfHeader header_;
};

}  // namespace

std::string read_elf_section(const std::filesystem::path& file, const std::string& name) {
  BinaryReader reader(file);
  const ElfFile elf(reader);
  return elf.content(elf.section(name));
}

ElfLinks read_elf_links(BinaryReader library) try {
  const ElfFile elf(library);
  const ElfSection dynamic = elf.section(".dynamic");
  const std::string strings = elf.content(elf.section(dynamic.link));
  ElfLinks links;
  for (uint64_t at = 0; at < dynamic.size; at += sizeof(DynamicEntry)) {
    const auto [tag, value] = library.record<DynamicEntry>(dynamic.at + at);
    if (tag == 0) break;
    if (value >= strings.size()) continue;
    const char* text = strings.c_str() + value;
    if (tag == kSonameTag) links.soname = text;
    if (tag == kNeededTag) links.needed.emplace_back(text);
    if (tag == kRpathTag || tag == kRunpathTag) links.fixed_run_path = split(text, ":");
  }
  std::erase_if(links.fixed_run_path, [](const std::string& folder) { return !folder.starts_with('/'); });
  return links;
} catch (const Error&) {
  return {};
}

}  // namespace opsmith
