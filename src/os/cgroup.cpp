#include "os/cgroup.hpp"

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "os/fields.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

bool lists(const std::string& list, const std::string& name) {
  return ("," + list + ",").find("," + name + ",") != std::string::npos;
}

// Lines read "4:cpu,cpuacct:/path". Version 2's has an empty list.
std::optional<fs::path> own_group(const std::string& memberships, const std::string& controller) {
  for (const std::string& line : split(memberships, "\n")) {
    const size_t list = line.find(':') + 1;
    const size_t end = line.find(':', list);
    if (end != std::string::npos && lists(line.substr(list, end - list), controller)) return line.substr(end + 1);
  }
  return std::nullopt;
}

// The folders of the process's group and of each one above it that is mounted.
std::vector<fs::path> group_folders(const fs::path& root, const std::string& controller) {
  const std::string memberships = read_if_there(root / "proc/self/cgroup");
  std::vector<fs::path> folders;
  // "36 27 0:32 /group /mount/point rw [tags] - type source options"
  for (const std::string& line : split(read_if_there(root / "proc/self/mountinfo"), "\n")) {
    if (line.find(" - cgroup") == std::string::npos) continue;
    const std::vector<std::string> words = split(line, " ");
    const bool is_version_2 = line.find(" - cgroup2 ") != std::string::npos;
    if (words.size() < 5 || (!is_version_2 && !lists(words.back(), controller))) continue;
    const std::optional<fs::path> group = own_group(memberships, is_version_2 ? "" : controller);
    if (!group) continue;
    folders.push_back(root / fs::path(words[4]).relative_path());
    // A container may have only its own group mounted.
    for (const fs::path& step : group->lexically_relative(words[3])) {
      if (step == "." || step == "..") break;
      folders.push_back(folders.back() / step);
    }
  }
  return folders;
}

// Nothing for "max" and "-1", which mean no limit.
std::optional<uint64_t> number_in(const fs::path& file) { return leading_number(read_if_there(file)); }

std::optional<uint64_t> number_of(const std::string& text, const std::string& name) {
  return leading_number(field_of(text, name).value_or(""));
}

void lower(std::optional<uint64_t>& value, uint64_t cap) { value = std::min(value.value_or(cap), cap); }

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* statistic_prefix;
};

constexpr MemoryFiles kMemoryFiles[] = {{"memory.max", "memory.current", ""},
                                        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}};

}  // namespace

std::optional<int> quota_in_cores(const fs::path& root) {
  std::optional<uint64_t> cores;
  for (const fs::path& folder : group_folders(root, "cpu")) {
    std::string setting = read_if_there(folder / "cpu.max");
    if (setting.empty()) {
      setting = read_if_there(folder / "cpu.cfs_quota_us") + " " + read_if_there(folder / "cpu.cfs_period_us");
    }
    const std::vector<std::string> words = split(setting, " \n");
    if (words.size() != 2) continue;
    const uint64_t quota = leading_number(words[0]).value_or(0);
    const uint64_t period = leading_number(words[1]).value_or(0);
    if (quota > 0 && period > 0) lower(cores, (quota - 1) / period + 1);
  }
  if (!cores) return std::nullopt;
  return static_cast<int>(std::min<uint64_t>(*cores, std::numeric_limits<int>::max()));
}

Memory capped_memory(const fs::path& root) {
  const std::string machine = read_if_there(root / "proc/meminfo");
  const std::optional<uint64_t> total_kib = number_of(machine, "MemTotal");
  if (!total_kib) return {};
  Memory memory{*total_kib * 1024, std::nullopt};
  if (const auto free_kib = number_of(machine, "MemAvailable")) memory.free = *free_kib * 1024;

  for (const fs::path& folder : group_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      const std::optional<uint64_t> limit = number_in(folder / files.limit);
      // Version 1 spells "no limit" as a huge number.
      if (!limit || *limit >= *total_kib * 1024) continue;
      const std::string statistics = read_if_there(folder / "memory.stat");
      uint64_t used = number_in(folder / files.usage).value_or(0);
      for (const std::string cache : {"active_file", "inactive_file", "slab_reclaimable"}) {
        used -= std::min(used, number_of(statistics, files.statistic_prefix + cache).value_or(0));
      }
      lower(memory.total, *limit);
      lower(memory.free, *limit - std::min(*limit, used));
    }
  }
  return memory;
}

}  // namespace opsmith
