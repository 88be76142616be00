// The key of each fact. Reading and writing JSON both follow these lists.
#pragma once

#include "probe/machine.hpp"

namespace opsmith {

// How an int is spelt: 86, "12.8" for 12080, or "8.6" for 86.
enum class Spelling { kNumber, kCudaVersion, kCapability };

// Each calls `field(key, member)` or `field(key, member, spelling)` for every member.

void each_field(Platform& platform, auto field) {
  field("system", platform.system);
  field("processor", platform.processor);
}

void each_field(System& system, auto field) {
  field("platform", system.platform);
  field("distribution", system.distribution);
  field("kernel", system.kernel);
  field("wsl", system.wsl);
  field("glibc_minor", system.glibc_minor);
  field("cpu", system.cpu);
  field("instruction_sets", system.instruction_sets);
  field("cores", system.cores);
  field("memory_total", system.memory_total);
  field("memory_free", system.memory_free);
  field("shm_total", system.shm_total);
  field("shm_free", system.shm_free);
}

void each_field(Gpu& gpu, auto field) {
  field("name", gpu.name);
  field("capability", gpu.capability, Spelling::kCapability);
}

void each_field(Driver& driver, auto field) {
  field("problem", driver.problem);
  field("cuda_version", driver.cuda_version, Spelling::kCudaVersion);
  field("gpus", driver.gpus);
}

void each_field(Card& card, auto field) {
  field("problem", card.problem);
  field("name", card.name);
  field("capability", card.capability, Spelling::kCapability);
  field("vbios", card.vbios);
  field("inforom", card.inforom);
  field("memory_total", card.memory_total);
  field("memory_free", card.memory_free);
  field("memory_used", card.memory_used);
  field("gpu_percent", card.gpu_percent);
  field("memory_percent", card.memory_percent);
  field("power_milliwatts", card.power_milliwatts);
  field("power_limit_milliwatts", card.power_limit_milliwatts);
  field("sm_mhz", card.sm_mhz);
  field("max_sm_mhz", card.max_sm_mhz);
  field("memory_mhz", card.memory_mhz);
  field("max_memory_mhz", card.max_memory_mhz);
}

void each_field(Nvml& nvml, auto field) {
  field("problem", nvml.problem);
  field("driver_version", nvml.driver_version);
  field("cards", nvml.cards);
}

void each_field(Torch& torch, auto field) {
  field("problem", torch.problem);
  field("version", torch.version);
  field("cuda", torch.cuda);
  field("hip", torch.hip);
  field("cxx11_abi", torch.cxx11_abi);
  field("architectures", torch.architectures);
}

void each_field(Dropin& dropin, auto field) {
  field("problem", dropin.problem);
  field("on", dropin.on);
  field("file", dropin.file);
}

void each_field(Python& python, auto field) {
  field("problem", python.problem);
  field("executable", python.executable);
  field("version", python.version);
  field("site_folders", python.site_folders);
  field("torch", python.torch);
  field("deepspeed", python.deepspeed);
  field("dropin", python.dropin);
}

// Its variables are left out, since they repeat the user's whole PATH.
void each_field(Compiler& compiler, auto field) {
  field("origin", compiler.origin);
  field("variable", compiler.variable);
  field("problem", compiler.problem);
  field("command", compiler.command);
  field("version", compiler.version);
  field("family", compiler.family);
  field("number", compiler.number);
  field("processor", compiler.processor);
  field("glibc_minor", compiler.glibc_minor);
  field("libstdcxx", compiler.libstdcxx);
  field("has_static_runtime", compiler.has_static_runtime);
  field("system", compiler.system);
  field("min_cuda", compiler.min_cuda, Spelling::kCudaVersion);
}

void each_field(Toolkit& toolkit, auto field) {
  field("origin", toolkit.origin);
  field("variable", toolkit.variable);
  field("problem", toolkit.problem);
  field("nvcc", toolkit.nvcc);
  field("kind", toolkit.kind);
  field("version", toolkit.version, Spelling::kCudaVersion);
  field("capabilities", toolkit.capabilities, Spelling::kCapability);
  field("max_gcc", toolkit.max_gcc);
  field("max_clang", toolkit.max_clang);
  field("min_msvc", toolkit.min_msvc);
  field("max_msvc", toolkit.max_msvc);
  field("static_runtime", toolkit.static_runtime);
  field("libraries", toolkit.libraries);
}

void each_field(Tools& tools, auto field) {
  field("compilers", tools.compilers);
  field("toolkits", tools.toolkits);
}

void each_field(Machine& machine, auto field) {
  field("system", machine.system);
  field("driver", machine.driver);
  field("nvml", machine.nvml);
  field("python", machine.python);
  field("tools", machine.tools);
  field("variables", machine.variables);
}

}  // namespace opsmith
