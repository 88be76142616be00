// The cards, from NVIDIA's management library, which is loaded at run time.
#pragma once

#include "probe/machine.hpp"

namespace opsmith {

// Asks in this process, so a sick driver can hang or crash it.
Nvml probe_nvml();

}  // namespace opsmith
