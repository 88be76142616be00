// One built library, and the record beside it that says where it runs. The record holds no path, so it can be moved.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "build/manifest.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

struct Entry {
  std::filesystem::path library;
  std::string op;
  Backend backend = Backend::kCpu;
  uintmax_t size = 0;
  std::string compiler;
  int glibc_minor = 0;  // the library needs glibc 2.N
  int toolkit_version = 0;
  std::vector<Architecture> architectures;
};

// Makes `folder`, with a copy of the library and its record, and waits until both are on disk.
void write_entry(const std::filesystem::path& folder, const std::filesystem::path& library, const std::string& op,
                 Backend backend, const Toolchain& toolchain);

// Nothing if the folder is not an entry, is damaged or has another format.
std::optional<Entry> read_entry(const std::filesystem::path& folder);

}  // namespace opsmith
