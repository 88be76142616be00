// JSON as people and their editors save it.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace opsmith {

// Takes comments, any line ending, a byte-order mark, and UTF-8 or UTF-16. Throws Error, naming the line or key, for
// bad syntax, a key given twice, more than 1,024 keys in an object, and more than 64 levels of nesting.
nlohmann::ordered_json parse_json(std::string_view bytes);

// For UTF-8 that a program wrote, with many keys. It takes no comments and does not keep the keys' order.
nlohmann::json parse_large_json(std::string_view text, size_t max_keys);

}  // namespace opsmith
