#include "build/entry.hpp"

#include <algorithm>
#include <string_view>

#include "base/checksum.hpp"
#include "base/elf.hpp"
#include "base/error.hpp"
#include "base/sha256.hpp"
#include "base/text.hpp"
#include "os/files.hpp"
#include "os/json_file.hpp"
#include "os/library.hpp"
#include "os/tree.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Json = nlohmann::ordered_json;

constexpr int kEntryFormat = 1;
constexpr size_t kNameDigits = 12;
constexpr const char* kRecordName = "entry.json";
constexpr const char* kInputsName = "inputs";

// Profilers and debuggers show this name, so it says which op it is.
fs::path library_name(const Entry& entry) {
  return path_from_utf8(entry.op + "_" + name_of(entry.backend) + (entry.is_dll ? ".dll" : ".so")).filename();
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

std::string text_of(const Json& record) { return record.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; }

Json record_of(const Entry& entry) {
  Json record = {{"format", kEntryFormat},
                 {"op", entry.op},
                 {"backend", name_of(entry.backend)},
                 {"size", entry.size},
                 {"compiler", entry.compiler},
                 {"glibc_minor", entry.glibc_minor},
                 {"toolkit_version", entry.toolkit_version},
                 {"architectures", join(names_of(entry.architectures), ";")},
                 {"own_libraries", entry.own_libraries},
                 {"toolkit_libraries", entry.toolkit_libraries}};
  if (entry.is_dll) record["system"] = "windows";
  return record;
}

// Nothing that is read here may be a pipe or a device, or the load would hang.
std::string checksum_of(const Entry& entry) {
  uint64_t sum =
      checksum(read_small_file(entry.library, entry.size), checksum(text_of(record_of(entry)) + entry.inputs));
  for (const std::string& name : entry.own_libraries) {
    sum = checksum(read_small_file(entry.library.parent_path() / kOwnFolder / path_from_utf8(name), std::string::npos),
                   sum);
  }
  return std::to_string(sum);
}

bool can_load(const fs::path& library) {
  try {
    Library(library).keep_loaded();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::string entry_name(const fs::path& library, const std::string& inputs) {
  return sha256(read_file(library) + inputs).substr(0, kNameDigits);
}

void write_entry(const fs::path& folder, const fs::path& library, const std::string& op, Backend backend,
                 const Toolchain& toolchain, const Dependencies& dependencies, const std::string& inputs) {
  const std::string content = read_file(library);
  Entry entry;
  entry.op = op;
  entry.backend = backend;
  entry.is_dll = library.extension() == ".dll";
  entry.library = folder / library_name(entry);
  entry.size = content.size();
  entry.inputs = inputs;
  entry.compiler = toolchain.compiler.version;
  entry.glibc_minor = entry.is_dll ? 0 : needed_glibc_minor(content);
  entry.toolkit_version = toolchain.toolkit.version;
  entry.architectures = toolchain.architectures;
  for (const fs::path& file : dependencies.toolkit) entry.toolkit_libraries.push_back(to_utf8(file));

  make_folders(folder);
  write_file(entry.library, content, Durability::kOnDisk);
  if (!inputs.empty()) write_file(folder / kInputsName, inputs, Durability::kOnDisk);
  if (!dependencies.own.empty()) make_folders(folder / kOwnFolder);
  for (const fs::path& file : dependencies.own) {
    const std::string own = read_file(file);
    const std::string soname = read_elf_links({"a library", own}).soname;
    const fs::path name = (soname.empty() ? file : path_from_utf8(soname)).filename();
    write_file(folder / kOwnFolder / name, own, Durability::kOnDisk);
    entry.own_libraries.push_back(to_utf8(name));
    entry.glibc_minor = std::max(entry.glibc_minor, needed_glibc_minor(own));
  }
  Json record = record_of(entry);
  record["checksum"] = checksum_of(entry);
  write_file(folder / kRecordName, text_of(record), Durability::kOnDisk);
}

std::optional<Entry> read_entry(const fs::path& folder) {
  if (!is_file(folder / kRecordName)) return std::nullopt;
  try {
    const Json record = read_json_file(folder / kRecordName);
    if (record.at("format") != kEntryFormat) return std::nullopt;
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
    entry.own_libraries = record.value("own_libraries", std::vector<std::string>());
    entry.toolkit_libraries = record.value("toolkit_libraries", std::vector<std::string>());
    if (is_file(folder / kInputsName)) entry.inputs = read_file(folder / kInputsName);
    entry.checksum = record.value("checksum", "");
    entry.is_dll = record.value("system", "linux") == "windows";
    entry.library = folder / library_name(entry);

    if (size_of_file(entry.library) != entry.size) return std::nullopt;
    return entry;
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool is_intact(const Entry& entry) try {
  if (!entry.checksum.empty()) return checksum_of(entry) == entry.checksum;
  // Slower, but the folder's name is a hash too.
  return entry_name(entry.library) == to_utf8(entry.library.parent_path().filename());
} catch (const Error&) {
  return false;
}

bool has_its_libraries(const Entry& entry) {
  return std::all_of(entry.toolkit_libraries.begin(), entry.toolkit_libraries.end(), [](const std::string& path) {
    const fs::path file = path_from_utf8(path);
    return is_file(file) || can_load(file.filename());
  });
}

}  // namespace opsmith
