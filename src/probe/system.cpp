#include "probe/system.hpp"

#include <fstream>

#include "os/environment.hpp"
#include "os/fields.hpp"

namespace opsmith {
namespace {

std::string distribution() {
  for (const char* file : {"/etc/os-release", "/usr/lib/os-release"}) {
    const std::string name = field_of(read_if_there(file), "PRETTY_NAME").value_or("");
    if (name.empty()) continue;
    return name.front() == '"' || name.front() == '\'' ? name.substr(1, name.size() - 2) : name;
  }
  return {};
}

// Reads no further than the first core, since the kernel is slow to describe hundreds.
std::string cpu_name() {
  std::ifstream cores("/proc/cpuinfo");
  for (std::string line; std::getline(cores, line) && !line.empty();) {
    if (const auto name = field_of(line, "model name")) return *name;
  }
  return {};
}

std::vector<std::string> instruction_sets() {
#if defined(__aarch64__)
  return {"neon"};
#elif defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    return {"avx2", "avx512"};
  }
  return {"avx2"};
#else
  return {};
#endif
}

}  // namespace

System probe_system() {
  System system{.platform = host_platform(),
                .distribution = distribution(),
                .kernel = kernel_release(),
                .glibc_minor = glibc_minor(),
                .cpu = cpu_name(),
                .instruction_sets = instruction_sets(),
                .cores = usable_cores(),
                .memory_total = total_memory(),
                .memory_free = free_memory()};
  // WSL 1 spells it with a capital.
  system.wsl = system.kernel.find("icrosoft") != std::string::npos;
  std::error_code error;
  if (const auto shm = std::filesystem::space("/dev/shm", error); !error) {
    system.shm_total = shm.capacity;
    system.shm_free = shm.available;
  }
  return system;
}

}  // namespace opsmith
