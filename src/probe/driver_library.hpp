// What the two libraries of NVIDIA's driver, CUDA's and NVML, have in common.
#pragma once

#include <string>

#include "os/library.hpp"

namespace opsmith {

inline constexpr const char* kDriverMismatch =
    "the NVIDIA driver's library and kernel module differ, as after an upgrade with no reboot";

// "580.65.06", or empty if the module is not loaded. `root` is the folder that holds proc and sys.
std::string kernel_module_version(const std::filesystem::path& root = "/");

// Where a Windows driver keeps nvcuda.dll or nvml.dll. The loader's own search would also take a file that lies in the
// current folder or on PATH. Throws Error if there is none.
std::filesystem::path windows_driver_file(const std::string& name);

class DriverLibrary {
 public:
  static constexpr int kNoSuchFunction = -1;

  // Throws Error with the reason in plain words. The library is never unloaded, since it starts threads.
  explicit DriverLibrary(const std::string& name);

  // Returns the function's status. The arguments must have the very types of its parameters.
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(library_.symbol(name));
    return function == nullptr ? kNoSuchFunction : function(arguments...);
  }

 private:
  Library library_;
};

}  // namespace opsmith
