// Looks into a DLL without loading it.
#pragma once

#include <filesystem>
#include <string>

namespace opsmith {

// Reads that section alone. Throws Error unless the file is a whole PE file that has it.
std::string read_pe_section(const std::filesystem::path& file, const std::string& name);

}  // namespace opsmith
