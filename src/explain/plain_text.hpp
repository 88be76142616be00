// What may be read as a log, and what may be shown of one.
#pragma once

#include <string>
#include <string_view>

namespace opsmith::explain {

// Throws Error if the decoded start of a file is not text.
void require_text(std::string_view text);

// Valid UTF-8 on one line, with no control character and nothing that reorders text on the screen.
std::string presentable(std::string_view text);

}  // namespace opsmith::explain
