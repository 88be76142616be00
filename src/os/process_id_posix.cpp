#include <unistd.h>

#include "os/process_id.hpp"

namespace opsmith {

int64_t process_id() { return getpid(); }

}  // namespace opsmith
