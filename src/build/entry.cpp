#include "build/entry.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "os/error.hpp"
#include "os/files.hpp"
#include "os/text.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Json = nlohmann::json;

constexpr int kFormat = 1;
constexpr const char* kRecordName = "entry.json";

// Profilers and debuggers show this name, so it says which op it is.
fs::path library_name(const std::string& op, Backend backend) {
  return fs::path(op + "_" + name_of(backend) + ".so").filename();
}

// A library names each glibc version that it takes a symbol from.
int needed_glibc_minor(std::string_view library) {
  constexpr std::string_view kTag = "GLIBC_2.";
  int newest = 0;
  for (size_t at = library.find(kTag); at != std::string_view::npos; at = library.find(kTag, at + 1)) {
    const std::string_view rest = library.substr(at + kTag.size());
    newest = std::max(newest, parse_count(rest.substr(0, rest.find_first_not_of("0123456789"))).value_or(0));
  }
  return newest;
}

}  // namespace

void write_entry(const fs::path& folder, const fs::path& library, const std::string& op, Backend backend,
                 const Toolchain& toolchain) {
  const std::string content = read_file(library);
  const Json record = {{"format", kFormat},
                       {"op", op},
                       {"backend", name_of(backend)},
                       {"size", content.size()},
                       {"compiler", toolchain.compiler.version},
                       {"glibc_minor", needed_glibc_minor(content)},
                       {"toolkit_version", toolchain.toolkit.version},
                       {"architectures", join(names_of(toolchain.architectures), ";")}};
  fs::create_directory(folder);
  write_file(folder / library_name(op, backend), content, Durability::kOnDisk);
  write_file(folder / kRecordName, record.dump(2, ' ', false, Json::error_handler_t::replace) + "\n",
             Durability::kOnDisk);
}

std::optional<Entry> read_entry(const fs::path& folder) {
  if (!is_file(folder / kRecordName)) return std::nullopt;
  try {
    const Json record = Json::parse(read_file(folder / kRecordName));
    if (record.at("format") != kFormat) return std::nullopt;
    const std::optional<Backend> backend = parse_backend(record.at("backend").get<std::string>());
    if (!backend) return std::nullopt;

    Entry entry;
    entry.backend = *backend;
    record.at("op").get_to(entry.op);
    record.at("size").get_to(entry.size);
    record.at("compiler").get_to(entry.compiler);
    record.at("glibc_minor").get_to(entry.glibc_minor);
    record.at("toolkit_version").get_to(entry.toolkit_version);
    entry.architectures = parse_architectures(record.at("architectures").get<std::string>());
    entry.library = folder / library_name(entry.op, entry.backend);

    std::error_code ignored;
    if (fs::file_size(entry.library, ignored) != entry.size) return std::nullopt;
    return entry;
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace opsmith
