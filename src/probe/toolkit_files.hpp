// What a toolkit's files say about it.
#pragma once

#include "probe/tools.hpp"

namespace opsmith {

// Takes a toolkit that has its nvcc and version, and what `nvcc --dryrun` printed. Puts the real nvcc in the place of a
// wrapper, and fills in the kind, the compiler limits, the libraries and any problem. Without a dry run, which needs a
// host compiler, the usual layouts are assumed.
void read_toolkit_files(Toolkit& toolkit, const std::string& dry_run, const Platform& platform);

}  // namespace opsmith
