#include "probe/torch_rules.hpp"

#include "base/text.hpp"
#include "os/fields.hpp"

namespace opsmith {
namespace {

// From after `start` up to `end`.
std::string text_after(const std::string& source, const std::string& start, char end) {
  const size_t at = source.find(start);
  if (at == std::string::npos) return {};
  const size_t begin = at + start.size();
  return source.substr(begin, source.find(end, begin) - begin);
}

// Reads lines such as "'12.8': ((6, 0, 0), (14, 0)),".
std::map<std::string, int> upper_bounds(const std::string& source, const std::string& table) {
  std::map<std::string, int> bounds;
  for (const std::string& line : split(text_after(source, "\n" + table, '}'), "\n")) {
    const std::vector<std::string> pieces = split(line, "'\"");
    if (pieces.size() != 3) continue;
    if (const auto bound = leading_number(pieces[2].substr(pieces[2].rfind('(') + 1))) {
      bounds[pieces[1]] = static_cast<int>(*bound);
    }
  }
  return bounds;
}

}  // namespace

TorchRules parse_torch_rules(const std::string& source) {
  // Its examples and error messages name other standards too, but not beside -fPIC as the flags for a JIT build do.
  const std::string flags = text_after(source, "common_cflags + ['-fPIC', '-std=c++", '\'');
  return {.standard = parse_count(flags).value_or(17),
          .gcc_below = upper_bounds(source, "CUDA_GCC_VERSIONS"),
          .clang_below = upper_bounds(source, "CUDA_CLANG_VERSIONS"),
          .architectures = split(text_after(source, " supported_arches = [", ']'), "'\", \r\n")};
}

TorchRules read_torch_rules(const std::vector<std::filesystem::path>& site_folders) {
  for (const std::filesystem::path& site : site_folders) {
    const std::string source = read_if_there(site / "torch" / "utils" / "cpp_extension.py");
    if (!source.empty()) return parse_torch_rules(source);
  }
  return {};
}

}  // namespace opsmith
