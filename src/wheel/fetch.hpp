// From what a user names to a folder of sources.
#pragma once

#include <filesystem>
#include <string>

#include "wheel/overlay.hpp"

namespace opsmith {

// A folder is used where it is. An archive, a requirement or a URL is unpacked in the overlay's temporary folder, from
// the indexes that the user's pip is set to use. Throws Error.
std::filesystem::path fetch_source(const std::string& source, const Overlay& overlay);

}  // namespace opsmith
