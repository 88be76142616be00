#include "probe/system.hpp"

#include "os/environment.hpp"
#include "os/fields.hpp"
#include "probe/processor.hpp"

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

}  // namespace

System probe_system() {
  const bool on_windows = host_platform().system == "windows";
  System system{.platform = host_platform(),
                .distribution = on_windows ? "Windows" : distribution(),
                .kernel = kernel_release(),
                .glibc_minor = glibc_minor(),
                .cpu = processor_name(),
                .instruction_sets = instruction_sets(),
                .cores = usable_cores(),
                .memory_total = total_memory(),
                .memory_free = free_memory()};
  if (on_windows) return system;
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
