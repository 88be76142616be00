// Looks into a 64-bit little-endian ELF file without loading it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/binary_reader.hpp"

namespace opsmith {

// Reads that section alone. Throws Error unless the file is whole and has it.
std::string read_elf_section(const std::filesystem::path& file, const std::string& name);

// What a library's dynamic section tells the loader.
struct ElfLinks {
  std::string soname{};                       // "libz.so.1"
  std::vector<std::string> needed{};          // the libraries that it links
  std::vector<std::string> fixed_run_path{};  // the absolute folders in its RUNPATH or RPATH
};

// Empty for a damaged file, and for any other kind, such as a DLL.
ElfLinks read_elf_links(BinaryReader library);

}  // namespace opsmith
