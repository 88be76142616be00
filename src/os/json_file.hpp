// A small JSON file that a person may have written.
#pragma once

#include <filesystem>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "os/files.hpp"

namespace opsmith {

// As parse_json, with the file's name in the error. It also refuses anything but a plain file of at most 1 MiB.
inline nlohmann::ordered_json read_json_file(const std::filesystem::path& file) {
  const std::string bytes = read_small_file(file, size_t{1} << 20);
  try {
    return parse_json(bytes);
  } catch (const Error& error) {
    throw Error(to_utf8(file) + ": " + error.what());
  }
}

}  // namespace opsmith
