#include "os/process_id.hpp"
#include "os/system_windows.hpp"

namespace opsmith {

int64_t process_id() { return GetCurrentProcessId(); }

}  // namespace opsmith
