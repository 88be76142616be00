#pragma once

#include <cstdlib>
#include <string>

namespace opsmith {

// For this process and those that it starts. The value must be ASCII.
inline void set_variable(const char* name, const std::string& value) {
#ifdef _WIN32
  _putenv_s(name, value.c_str());
#else
  setenv(name, value.c_str(), 1);
#endif
}

}  // namespace opsmith
