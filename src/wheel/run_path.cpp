#include "wheel/run_path.hpp"

#include "os/text.hpp"
#include "wheel/records.hpp"

namespace opsmith {
namespace {

constexpr std::string_view kElfSignature = "\177ELF\2\1";
constexpr uint64_t kSectionsAt = 0x28;
constexpr uint64_t kSectionCountAt = 0x3c;
constexpr uint32_t kDynamicSection = 6;
constexpr uint64_t kOldRunPath = 15;
constexpr uint64_t kRunPath = 29;
constexpr size_t kLongestRunPath = size_t{1} << 16;

struct Section {
  uint32_t name, type;
  uint64_t flags, address, at, size;
  uint32_t strings, info;
  uint64_t alignment, entry_size;
};

struct Setting {
  uint64_t tag, value;
};

}  // namespace

std::vector<std::string> fixed_run_path_of(const std::filesystem::path& library) {
  std::ifstream file(library, std::ios::binary);
  if (bytes_at(file, 0, kElfSignature.size()) != kElfSignature) return {};
  const auto table = record_at<uint64_t>(file, kSectionsAt);
  const auto count = record_at<uint16_t>(file, kSectionCountAt);
  const auto section = [&](uint64_t index) { return record_at<Section>(file, table + index * sizeof(Section)); };
  for (uint64_t index = 0; index < count; ++index) {
    const Section dynamic = section(index);
    if (dynamic.type != kDynamicSection) continue;
    for (uint64_t at = 0; at < dynamic.size; at += sizeof(Setting)) {
      const auto setting = record_at<Setting>(file, dynamic.at + at);
      if (setting.tag == 0) break;
      if (setting.tag != kRunPath && setting.tag != kOldRunPath) continue;
      const std::string text = bytes_at(file, section(dynamic.strings).at + setting.value, kLongestRunPath);
      std::vector<std::string> folders = split(text.substr(0, text.find('\0')), ":");
      std::erase_if(folders, [](const std::string& folder) { return !folder.starts_with('/'); });
      return folders;
    }
  }
  return {};
}

}  // namespace opsmith
