#include "resolve/architecture_spelling.hpp"

#include "base/text.hpp"

namespace opsmith {
namespace {

// The machine code and the PTX of one architecture, which most tools write as one item.
struct Item {
  std::string number;  // "90a"
  std::string dotted;
  bool machine_code = false;
  bool ptx = false;
};

template <class Spell>
std::string spell(const std::vector<Architecture>& list, std::string_view separator, Spell spell_item) {
  std::vector<Item> items;
  for (const Architecture& code : list) {
    const std::string name = name_of(code);
    const std::string number = name.substr(name.find('_') + 1);
    if (items.empty() || items.back().number != number) items.push_back({number, dotted_name(code)});
    (code.ptx ? items.back().ptx : items.back().machine_code) = true;
  }
  std::vector<std::string> words;
  words.reserve(items.size());
  for (const Item& item : items) words.push_back(spell_item(item));
  return join(words, separator);
}

}  // namespace

std::string dotted_name(const Architecture& code) {
  std::string name = std::to_string(code.capability / 10) + "." + std::to_string(code.capability % 10);
  if (code.suffix != '\0') name += code.suffix;
  return name;
}

std::string spell_for_torch(const std::vector<Architecture>& list) {
  return spell(list, ";", [](const Item& item) { return item.dotted + (item.ptx ? "+PTX" : ""); });
}

std::string spell_for_bazel(const std::vector<Architecture>& list) {
  return spell(list, ",", [](const Item& item) { return (item.ptx ? "compute_" : "sm_") + item.number; });
}

std::string spell_for_cmake(const std::vector<Architecture>& list) {
  return spell(list, ";", [](const Item& item) {
    if (item.ptx && item.machine_code) return item.number;
    return item.number + (item.ptx ? "-virtual" : "-real");
  });
}

std::string spell_as_numbers(const std::vector<Architecture>& list) {
  return spell(list, ";", [](const Item& item) { return item.number; });
}

std::vector<std::string> spell_for_nvcc(const std::vector<Architecture>& list) {
  std::vector<std::string> flags;
  flags.reserve(list.size());
  for (const Architecture& code : list) {
    flags.push_back("-gencode=arch=" + name_of(Architecture{code.capability, code.suffix, true}) +
                    ",code=" + name_of(code));
  }
  return flags;
}

}  // namespace opsmith
