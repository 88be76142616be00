#include "probe/torch_files.hpp"

#include <algorithm>

#include "base/elf.hpp"
#include "base/error.hpp"
#include "base/pe.hpp"
#include "base/text.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// Reads "cuda = '12.1'" or "cuda: Optional[str] = '12.9'". Empty for None.
std::string assigned_text(const std::string& source, const std::string& name) {
  const std::string value = field_of(source, name).value_or("");
  const size_t open = value.find_first_of("'\"");
  if (open == std::string::npos) return {};
  return value.substr(open + 1, value.find(value[open], open + 1) - open - 1);
}

// conda keeps some of the libraries in <prefix>/lib, above python3.N/site-packages/torch. On Windows they are in
// <prefix>/Library/bin, and torch is in <prefix>/Lib/site-packages.
fs::path find_library(const fs::path& package, const std::string& name) {
  const fs::path above = package.parent_path().parent_path().parent_path();
  for (const fs::path& folder : {package / "lib", above, above / "Library" / "bin"}) {
    if (is_file(folder / name)) return folder / name;
  }
  throw Error("there is no " + to_utf8(package / "lib" / name));
}

// The C strings in a section that hold `word`.
std::vector<std::string> strings_with(const std::string& section, const std::string& word) {
  std::vector<std::string> strings;
  for (size_t at = section.find(word); at != std::string::npos;) {
    const size_t begin = section.rfind('\0', at) + 1;
    at = section.find(word, begin + strings.emplace_back(section.c_str() + begin).size());
  }
  return strings;
}

// Only torch's own symbols tell: builds with the old ABI also carry parts of libstdc++ that have the new one.
bool has_cxx11_abi(const fs::path& c10) {
  const std::vector<std::string> symbols = strings_with(read_elf_section(c10, ".dynstr"), "__cxx11");
  return std::any_of(symbols.begin(), symbols.end(),
                     [](const std::string& name) { return name.starts_with("_ZN3c10"); });
}

bool is_architecture(const std::string& word) {
  return (word.starts_with("sm_") || word.starts_with("compute_")) && leading_number(word.substr(word.find('_') + 1));
}

// The string behind torch.cuda.get_arch_list().
std::vector<std::string> architectures_in(const std::string& constants) {
  std::vector<std::string> longest;
  for (const char* prefix : {"sm_", "compute_"}) {
    for (const std::string& text : strings_with(constants, prefix)) {
      const std::vector<std::string> words = split(text, " ");
      if (words.size() > longest.size() && std::all_of(words.begin(), words.end(), is_architecture)) longest = words;
    }
  }
  return longest;
}

}  // namespace

Torch read_torch(const fs::path& package, const Platform& platform) {
  Torch torch;
  try {
    const fs::path file = package / "version.py";
    if (!is_file(file)) throw Error(to_utf8(package) + " has no version.py, so it is not a whole torch");
    const std::string source = read_file(file);
    torch.version = assigned_text(source, "__version__");
    torch.cuda = assigned_text(source, "cuda");
    torch.hip = assigned_text(source, "hip");
    if (torch.version.empty()) throw Error(to_utf8(file) + " names no version");
    if (platform.system == "windows") {
      // The choice of ABI is libstdc++'s, so there is none here.
      const fs::path bindings = find_library(package, "torch_python.dll");
      if (!torch.cuda.empty()) torch.architectures = architectures_in(read_pe_section(bindings, ".rdata"));
      return torch;
    }
    torch.cxx11_abi = has_cxx11_abi(find_library(package, "libc10.so"));
    if (torch.cuda.empty()) return torch;
    torch.architectures = architectures_in(read_elf_section(find_library(package, "libtorch_python.so"), ".rodata"));
  } catch (const Error& error) {
    torch.problem = error.what();
  }
  return torch;
}

}  // namespace opsmith
