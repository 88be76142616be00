// One built library, and the record beside it that says where it runs. The record holds no path of the op or the
// cache, so both can be moved.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "build/linking.hpp"
#include "build/manifest.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

struct Entry {
  std::filesystem::path library;
  std::string op;
  Backend backend = Backend::kCpu;
  bool is_dll = false;
  uintmax_t size = 0;
  std::string compiler;
  int glibc_minor = 0;  // the library needs glibc 2.N
  int toolkit_version = 0;
  std::vector<Architecture> architectures;
  std::vector<std::string> own_libraries;      // the names of files in kOwnFolder
  std::vector<std::string> toolkit_libraries;  // absolute paths
  std::string inputs;                          // as inputs.hpp records them; empty for a bundled op
  std::string checksum;                        // of the record and the files; an older entry has none
};

// The name of the folder for an entry with this library and these inputs.
std::string entry_name(const std::filesystem::path& library, const std::string& inputs = {});

// Makes `folder`, with copies of the library and its own dependencies and a record, and waits until all are on disk.
void write_entry(const std::filesystem::path& folder, const std::filesystem::path& library, const std::string& op,
                 Backend backend, const Toolchain& toolchain, const Dependencies& dependencies = {},
                 const std::string& inputs = {});

// Reads only the record. Nothing if the folder is not an entry, is plainly damaged or has another format.
std::optional<Entry> read_entry(const std::filesystem::path& folder);

// Reads all of it. True if it is as it was written.
bool is_intact(const Entry& entry);

// True if each of its toolkit's libraries is where it was, or where the loader finds it.
bool has_its_libraries(const Entry& entry);

}  // namespace opsmith
