#pragma once

#include "cli/output.hpp"
#include "probe/machine.hpp"

namespace opsmith::cli {

// Rows of a label and a line. Unless `verbose`, the tools shown are the first of each kind and those that variables
// name.
Rows machine_as_rows(const Machine& machine, bool verbose);

}  // namespace opsmith::cli
