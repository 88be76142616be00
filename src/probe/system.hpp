// The operating system, the processor and the memory.
#pragma once

#include "probe/machine.hpp"

namespace opsmith {

System probe_system();

}  // namespace opsmith
