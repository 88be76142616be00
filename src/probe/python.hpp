// A Python interpreter, its folders of packages and its torch.
#pragma once

#include "probe/machine.hpp"

namespace opsmith {

// `name` is a path or a name on PATH. If it is empty: OPSMITH_PYTHON, else python3 or python.
Python probe_python(const std::string& name, std::chrono::milliseconds patience);

}  // namespace opsmith
