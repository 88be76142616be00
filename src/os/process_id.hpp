#pragma once

#include <cstdint>

namespace opsmith {

// Never cached, so a change of value reveals a fork.
int64_t process_id();

}  // namespace opsmith
