#include "probe/nvml.hpp"

#include <array>

#include "base/error.hpp"
#include "probe/driver_library.hpp"

namespace opsmith {
namespace {

#ifdef _WIN32
constexpr const char* kNvmlLibrary = "nvml.dll";
#else
constexpr const char* kNvmlLibrary = "libnvidia-ml.so.1";
#endif

// From nvml.h.
enum Status {
  kNoPermission = 4,
  kInsufficientPower = 8,
  kDriverNotLoaded = 9,
  kCorruptInforom = 14,
  kGpuLost = 15,
  kResetRequired = 16,
  kBlocked = 17,
  kMismatch = 18,
};
constexpr int kSmClock = 1;
constexpr int kMemoryClock = 2;

struct MemoryV1 {
  uint64_t total, free, used;
};

struct MemoryV2 {
  uint32_t version;
  uint64_t total, reserved, free, used;
};
constexpr uint32_t kMemoryV2 = sizeof(MemoryV2) | 2U << 24;

struct Utilization {
  unsigned gpu, memory;
};

using Text = std::array<char, 256>;
constexpr unsigned kTextSize = sizeof(Text) - 1;

std::string describe_nvml_status(const char* function, int status) {
  switch (status) {
    case DriverLibrary::kNoSuchFunction: return std::string(kNvmlLibrary) + " has no " + function;
    case kNoPermission: return "this user has no permission to use the GPU";
    case kInsufficientPower: return "the GPU's power cables are not attached";
    case kDriverNotLoaded: return "the NVIDIA driver is not loaded";
    case kCorruptInforom: return "the GPU's InfoROM is corrupt";
    case kGpuLost: return "the GPU has fallen off the bus";
    case kResetRequired: return "the GPU needs a reset";
    case kBlocked: return "the operating system or the container blocks access to the GPU";
    case kMismatch: return kDriverMismatch;
    default: return std::string(function) + " failed with NVML error " + std::to_string(status);
  }
}

class CardReader {
 public:
  CardReader(const DriverLibrary& library, void* device) : library_(library), device_(device) {}

  Card read() {
    card_.name = text("nvmlDeviceGetName");
    card_.vbios = text("nvmlDeviceGetVbiosVersion");
    card_.inforom = text("nvmlDeviceGetInforomImageVersion");
    if (int major = 0, minor = 0; ask("nvmlDeviceGetCudaComputeCapability", &major, &minor)) {
      card_.capability = 10 * major + minor;
    }
    // The first version counts what the driver reserves as used, which nvidia-smi does not.
    if (!read_memory("nvmlDeviceGetMemoryInfo_v2", MemoryV2{kMemoryV2, 0, 0, 0, 0})) {
      read_memory("nvmlDeviceGetMemoryInfo", MemoryV1{});
    }
    if (Utilization busy{}; ask("nvmlDeviceGetUtilizationRates", &busy)) {
      card_.gpu_percent = static_cast<int>(busy.gpu);
      card_.memory_percent = static_cast<int>(busy.memory);
    }
    card_.power_milliwatts = number("nvmlDeviceGetPowerUsage");
    card_.power_limit_milliwatts = number("nvmlDeviceGetEnforcedPowerLimit");
    card_.sm_mhz = number("nvmlDeviceGetClockInfo", kSmClock);
    card_.max_sm_mhz = number("nvmlDeviceGetMaxClockInfo", kSmClock);
    card_.memory_mhz = number("nvmlDeviceGetClockInfo", kMemoryClock);
    card_.max_memory_mhz = number("nvmlDeviceGetMaxClockInfo", kMemoryClock);
    return card_;
  }

 private:
  // Most failures mean only that the card lacks the field.
  template <class... Arguments>
  bool ask(const char* function, Arguments... arguments) {
    const int status = library_.call(function, device_, arguments...);
    const bool is_fault = status == kCorruptInforom || status == kGpuLost || status == kResetRequired;
    if (is_fault) card_.problem = describe_nvml_status(function, status);
    return status == 0;
  }

  std::optional<std::string> text(const char* function) {
    Text value{};
    if (!ask(function, value.data(), kTextSize) || value[0] == '\0') return std::nullopt;
    return value.data();
  }

  template <class... Arguments>
  std::optional<int> number(const char* function, Arguments... arguments) {
    unsigned value = 0;
    if (!ask(function, arguments..., &value) || static_cast<int>(value) < 0) return std::nullopt;
    return static_cast<int>(value);
  }

  template <class Memory>
  bool read_memory(const char* function, Memory memory) {
    if (!ask(function, &memory)) return false;
    card_.memory_total = memory.total;
    card_.memory_free = memory.free;
    card_.memory_used = memory.used;
    return true;
  }

  const DriverLibrary& library_;
  void* device_;
  Card card_;
};

Card probe_card(const DriverLibrary& library, unsigned index) {
  constexpr const char* kFunction = "nvmlDeviceGetHandleByIndex_v2";
  void* device = nullptr;
  const int status = library.call(kFunction, index, &device);
  return status == 0 ? CardReader(library, device).read() : Card{.problem = describe_nvml_status(kFunction, status)};
}

template <class... Arguments>
void require(const DriverLibrary& library, const char* name, Arguments... arguments) {
  if (const int status = library.call(name, arguments...); status != 0) throw Error(describe_nvml_status(name, status));
}

}  // namespace

Nvml probe_nvml() {
  Nvml nvml;
  try {
    const DriverLibrary library(kNvmlLibrary);
    require(library, "nvmlInit_v2");
    if (Text version{}; library.call("nvmlSystemGetDriverVersion", version.data(), kTextSize) == 0) {
      nvml.driver_version = version.data();
    }
    unsigned count = 0;
    require(library, "nvmlDeviceGetCount_v2", &count);
    for (unsigned index = 0; index < count; ++index) nvml.cards.push_back(probe_card(library, index));
    if (count == 0) nvml.problem = "the NVIDIA driver sees no GPU";
    library.call("nvmlShutdown");
  } catch (const Error& error) {
    nvml.problem = error.what();
  }
  return nvml;
}

}  // namespace opsmith
