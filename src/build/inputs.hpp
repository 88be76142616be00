// What a build took from the machine: the headers and libraries that CPATH, an absolute -I or -L and the like led to,
// and the options in variables such as NVCC_APPEND_FLAGS. Only the tools know those files, so they cannot be in the
// key, which needs no compiler. Each entry keeps a record of them instead, and is a hit only while the record holds.
//
// The files of the operating system and of the CUDA toolkit are part of the toolchain, and are not in the record: a
// cache must serve a machine that has other versions of them, or none.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "build/plan.hpp"

namespace opsmith {

// Where a build would look now.
struct Surroundings {
  std::filesystem::path folder;  // the op's
  std::vector<std::filesystem::path> header_folders{};
  std::vector<std::filesystem::path> library_folders{};
  std::string options{};
};
Surroundings surroundings_of(const Blueprint& blueprint);

// The record of a build that began at `start` and read these files. Throws Error if one has been written since.
std::string record_inputs(const Blueprint& blueprint, const Toolchain& toolchain, const FilesRead& read,
                          std::filesystem::file_time_type start);

enum class Currency {
  kStale,
  kUnconfirmed,  // nothing differs, but some file is not here, as on another machine
  kCurrent,
};
Currency currency_of(const std::string& record, const Surroundings& surroundings);

}  // namespace opsmith
