#pragma once

#include <cstdint>
#include <string_view>

namespace opsmith {

// XXH64. It finds damage, not forgery, and is quick enough to run over a library at every load.
uint64_t checksum(std::string_view bytes, uint64_t seed = 0);

}  // namespace opsmith
