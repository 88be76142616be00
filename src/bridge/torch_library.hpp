#pragma once

#include "os/library.hpp"

namespace opsmith::bridge {

#ifdef _WIN32
inline constexpr const char* kTorchLibrary = "torch_cpu.dll";
#else
inline constexpr const char* kTorchLibrary = "libtorch_cpu.so";
#endif

// Looks in the torch that is already loaded, and in the libraries that it needs. False, and null, if it is not there.
template <class Function>
bool find_in_torch(const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(find_loaded_symbol(kTorchLibrary, name));
  return function != nullptr;
}

}  // namespace opsmith::bridge
