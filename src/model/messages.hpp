// Errors about files that a stranger may have written.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith::model {

// As JSON spells it, in ASCII and cut short.
inline std::string shown(const nlohmann::json& value) {
  constexpr size_t kMaxLength = 160;
  const std::string text = value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

// Puts the file's name before any Error of read().
template <class Read>
auto naming(const std::filesystem::path& file, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    throw Error(printable(to_utf8(file) + ": " + error.what()));
  }
}

}  // namespace opsmith::model
