#include "resolve/architecture_list.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith {
namespace {

// What each name means to torch.
constexpr std::pair<std::string_view, std::string_view> kGenerations[] = {{"kepler", "3.5+ptx"},
                                                                          {"kepler+tesla", "3.7"},
                                                                          {"maxwell", "5.0;5.2+ptx"},
                                                                          {"maxwell+tegra", "5.3"},
                                                                          {"pascal", "6.0;6.1+ptx"},
                                                                          {"volta", "7.0+ptx"},
                                                                          {"volta+tegra", "7.2"},
                                                                          {"turing", "7.5+ptx"},
                                                                          {"ampere", "8.0;8.6+ptx"},
                                                                          {"ampere+tegra", "8.7"},
                                                                          {"ada", "8.9+ptx"},
                                                                          {"hopper", "9.0+ptx"},
                                                                          {"blackwell", "10.0;10.3;12.0;12.1+ptx"},
                                                                          {"blackwell+tegra", "11.0"},
                                                                          {"rubin", "10.7+ptx"}};

bool strip_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool strip_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

std::vector<std::string> items_of(std::string_view list) {
  std::string text(list);
  // Lists are pasted from web pages, with typographic quotes and no-break spaces.
  for (const std::string_view mark : {"\u2018", "\u2019", "\u201c", "\u201d", "\u00a0"}) {
    for (size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at)) {
      text.replace(at, mark.size(), mark.size(), ' ');
    }
  }
  std::vector<std::string> items;
  for (const std::string& word : split(text, ";, \t\r\n\"'[]\\")) {
    if (!items.empty() && (word.starts_with('+') || items.back().ends_with('+'))) {
      items.back() += word;
    } else {
      items.push_back(word);
    }
  }
  return items;
}

// `item` is in lower case.
bool add_number(std::string_view item, std::vector<Architecture>& listed) {
  const bool only_ptx = strip_prefix(item, "compute_") || strip_suffix(item, "-virtual");
  if (!only_ptx && !strip_prefix(item, "sm_") && !strip_prefix(item, "sm")) strip_suffix(item, "-real");
  const bool with_ptx = strip_suffix(item, "+ptx");
  const char suffix = strip_suffix(item, "a") ? 'a' : strip_suffix(item, "f") ? 'f' : '\0';
  const std::optional<int> capability = parse_capability(item);
  if (!capability) return false;
  if (!only_ptx) listed.push_back({*capability, suffix, false});
  if (only_ptx || with_ptx) listed.push_back({*capability, suffix, true});
  return true;
}

bool add_generation(std::string_view item, std::vector<Architecture>& listed) {
  strip_suffix(item, "+ptx");
  for (const auto& [name, numbers] : kGenerations) {
    if (name != item) continue;
    for (const std::string& number : split(numbers, ";")) add_number(number, listed);
    return true;
  }
  return false;
}

}  // namespace

ArchitectureList parse_architecture_list(std::string_view text) {
  ArchitectureList list;
  for (const std::string& typed : items_of(text)) {
    const std::string item = lower_case(typed);
    if (item == "native" || item == "auto") {
      list.native = true;
    } else if (item == "all") {
      list.all = true;
    } else if (!add_number(item, list.listed) && !add_generation(item, list.listed)) {
      throw Error(
          "\"" + typed + "\" is not a GPU architecture\n" +
          "  fix: write it as 8.6, 9.0a, sm_90, 7.5+PTX, compute_75, Ampere, native or all, with ; between items");
    }
  }
  sort_and_merge(list.listed);
  return list;
}

std::vector<Architecture> parse_architectures(std::string_view list) { return parse_architecture_list(list).listed; }

}  // namespace opsmith
