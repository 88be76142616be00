// A Python interpreter, its folders of packages and its torch.
#pragma once

#include "probe/machine.hpp"

namespace opsmith {

// `name` is a path or a name on PATH. If it is empty: OPSMITH_PYTHON, else python3 or python.
Python probe_python(const std::string& name, std::chrono::milliseconds patience);

// The values that a script printed as "\0opsmith-NAME=VALUE\0", less the empty ones.
std::vector<std::string> facts_in(const std::string& output, const std::string& name);

}  // namespace opsmith
