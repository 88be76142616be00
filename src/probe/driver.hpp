// NVIDIA's driver and its GPUs, from the driver API, which is loaded at run time.
#pragma once

#include <string>
#include <vector>

namespace opsmith {

// CUDA versions are 1000 * major + 10 * minor, as the driver gives them.
constexpr int cuda_major(int version) { return version / 1000; }
inline std::string cuda_version_name(int version) {
  return std::to_string(cuda_major(version)) + "." + std::to_string(version % 1000 / 10);
}

struct Gpu {
  std::string name;
  int capability = 0;  // 10 * major + minor
};

struct Driver {
  int cuda_version = 0;
  std::vector<Gpu> gpus;  // by CUDA's device index
  std::string problem;    // why there are none
};

// Initialises CUDA in this process, but makes no context.
Driver probe_driver();

}  // namespace opsmith
