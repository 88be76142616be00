// JSON as people and their editors save it.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace opsmith {

// Takes comments, any line ending, a byte-order mark, and UTF-8 or UTF-16. Throws Error, naming the file and the line
// or key, for bad syntax, a key given twice, anything but a plain file, and more than 1 MiB or 64 levels of nesting.
nlohmann::ordered_json read_json_file(const std::filesystem::path& file);

}  // namespace opsmith
