// Looks into a shared library without loading it.
#pragma once

#include <filesystem>
#include <string>

namespace opsmith {

// Reads that section alone. Throws Error unless the file is a whole 64-bit little-endian ELF file that has it.
std::string read_elf_section(const std::filesystem::path& file, const std::string& name);

}  // namespace opsmith
