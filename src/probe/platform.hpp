// The system and processor that a library is made for.
#pragma once

#include <string>

namespace opsmith {

struct Platform {
  std::string system;
  std::string processor;
};

inline std::string name_of(const Platform& platform) { return platform.system + "-" + platform.processor; }

// Between the folders of a variable such as PATH.
inline char list_separator(const Platform& platform) { return platform.system == "windows" ? ';' : ':'; }

inline Platform host_platform() {
#ifdef _WIN32
  const char* system = "windows";
#else
  const char* system = "linux";
#endif
#if defined(__x86_64__) || defined(_M_X64)
  return {system, "x86_64"};
#elif defined(__aarch64__) || defined(_M_ARM64)
  return {system, "aarch64"};
#else
  return {system, "other"};
#endif
}

}  // namespace opsmith
