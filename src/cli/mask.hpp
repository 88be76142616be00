#pragma once

#include <string>

#include "os/user.hpp"

namespace opsmith::cli {

// The text with "~" for the user's home folder and "<user>" for their name.
std::string masked(std::string text, const User& user);

}  // namespace opsmith::cli
