// The code, the GPU and the driver do not suit each other.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Rule> gpu_rules() {
  using enum Weight;
  return {
      {"arch-list-invalid",
       {{kSure,
         "unknown cuda arch|unsupported torch_cuda_arch_list entry|unknown cuda architecture name|invalid cuda "
         "architecture"},
        {kSure,
         "unsupported gpu architecture & !architecture {compute_|sm_}$real_arch|architecture "
         "{compute_|sm_}native|architecture compute_ & !@$no_gpu"},
        {kSure,
         "unsupported gpu architecture & !architecture {compute_|sm_}$real_arch & architecture {compute_|sm_}$digit"},
        {kSure, "unsupported gpu architecture & !architecture {compute_|sm_}$digit & !@$no_gpu"},
        {kSure,
         "is not defined for option gpu-{architecture|code}|is not in keyword=value format & !value "
         "{compute_|sm_}$real_arch"},
        {kLikely,
         "invalid literal for int|could not convert string to float|values to unpack & "
         "^_get_cuda_arch_flags|compute_capability_args|filter_ccs|cuda_arch_list"},
        {kSure, "is not one of the following & ^cuda_architectures|cudaarchs"}},
       "An architecture[, {arch},] is malformed, or the build code does not know it.",
       "Write the list as in `export TORCH_CUDA_ARCH_LIST=\"8.6;9.0\"`, or for CMake "
       "`-DCMAKE_CUDA_ARCHITECTURES=\"86;90\"`. If it was worked out from a new GPU, update "
       "torch or the package."},
      {"arch-unsupported-by-toolkit",
       {{kSure, "architecture {compute_|sm_}$real_arch & unsupported gpu|unsupported cuda gpu"},
        {kSure, "value {compute_|sm_}$real_arch & is not defined for option"},
        {kLikely, "is required for compute capability|is required for gpus with compute capability & error:"},
        {kSure, "invalid value for --gpu-architecture"}},
       "This toolkit cannot compile for the GPU[ ({target})]: that GPU is newer than the toolkit, or the toolkit has "
       "dropped it.",
       "Choose a toolkit that covers it (sm_89 and sm_90 came in 11.8, sm_100 and sm_120 in 12.8, and CUDA 13 "
       "starts at sm_75), or take it out of TORCH_CUDA_ARCH_LIST or CMAKE_CUDA_ARCHITECTURES."},
      {"arch-list-empty",
       {{kSure, "indexerror: list index out of range & ^_get_cuda_arch_flags|arch_list[-1]|compute_capability_args"},
        {kSure,
         "found no cuda devices. set|cannot probe cuda device capabilities|cuda_architectures is "
         "empty|cuda_architectures must be non-empty"},
        {kSure,
         "is set to native, but no {gpu|nvidia gpu}|failed to detect a default cuda architecture & "
         "!@$compiler_error|nvcc fatal"},
        {kSure, "unsupported gpu architecture & !architecture {compute_|sm_}$digit & @$no_gpu"},
        {kLikely, "torch_cuda_arch_list & error: & no gpu|not set|gpus visible|no cuda device|must be set"},
        {kLikely, "specify the target {gpu architecture|compute capabilit} & $error"}},
       "No GPU was visible during the build, and no architecture was given.",
       "Name your GPUs, as in `export TORCH_CUDA_ARCH_LIST=\"8.6;9.0\"` (CMAKE_CUDA_ARCHITECTURES for CMake), or build "
       "where the GPU is visible."},
      {"gpu-too-old",
       {{kSure, "requires .target sm_|not supported on .target sm_|requires sm_{$digit}|only supported for sm_"},
        {kSure,
         "no compute capabilities remaining after filtering|only supports ampere|ampere gpus or newer|too old to be "
         "supported by the triton"},
        {kSure,
         "only supported on gpus with compute capability|requires compute capability|is not supported in this "
         "architecture & ^$error"},
        {kSure,
         "__h{add|sub|mul|div|fma|neg|gt|lt|ge|le|eq|max|min}{|2}~|__dp4a|__nanosleep|__reduce_{add|min|max|and|or|xor}"
         "_sync|__match_{any|all}_sync|~h2{exp|div}|~"
         "hexp~|~wmma~|~nvcuda~ & is undefined|must be a namespace name|must be a class or namespace & @$old_target"},
        {kSure, "~atomicadd~ & no instance of overloaded & @$old_target"},
        {kLikely,
         "compute capabilit|only supported on ampere|only supported on devices with|requires device with capability & "
         "error:|not supported because & at least|or higher|or newer|>=|too old|minimum|ampere"},
        {kLikely, "current cuda device does not support bfloat16|doesn't support bf16|capability is too old & $error"}},
       "The code needs an instruction or a data type[, {feature},] that the target GPU lacks[: it needs {needed_arch} "
       "or later].",
       "Take the old target out of TORCH_CUDA_ARCH_LIST, use a code path without that feature, or use a newer GPU."},
      {"no-kernel-image",
       {{kSure,
         "no kernel image is "
         "available|cudaerrornokernelimagefordevice|cuda_error_no_binary_for_gpu|hiperrornobinaryforgpu"},
        {kLikely, "invalid device function|cudaerrorinvaliddevicefunction"}},
       "The binary loaded, but has no code for this GPU[ ({gpu_arch})].",
       "Rebuild with this GPU's architecture in TORCH_CUDA_ARCH_LIST and clear cached builds, or install a build (of "
       "torch too) that includes it."},
      {"driver-too-old",
       {{kSure, "driver version is insufficient|cudaerrorinsufficientdriver|nvidia driver on your system is too old"},
        {kSure,
         "ptx was compiled with an unsupported toolchain|unsupported_ptx_version|cudaerrorunsupportedptxversion"},
        {kSure,
         "requires a newer driver|not supported in the installed cuda "
         "driver|cudaerrorcallrequiresnewerdriver|unsatisfied condition: cuda>="},
        {kSure, "unsupported .version & ptxas application|cuda error|cumodule|jit compil"},
        {kSure, "undefined symbol: cu{tensormap|getprocaddress|launchkernelex|library|greenctx|kernelget}"},
        {kLikely, "device kernel image is invalid|forward compatibility was attempted"},
        {kLikely, "$no_device & @nvidia driver on your system is too old"}},
       "The NVIDIA driver[, which is for CUDA {driver},] is older than the CUDA version that made this binary or its "
       "PTX.",
       "Update the driver, or use a torch and a toolkit no newer than the CUDA version that nvidia-smi shows."},
      {"driver-missing",
       {{kSure, "libcuda.so{|.1}|libnvidia-ml.so|nvcuda.dll & $unloadable & !@$linker"},
        {kSure, "libcuda.so.1|libnvidia-ml.so.1 & $unloadable"},
        {kSure,
         "found no nvidia driver|couldn't communicate with the nvidia driver|driver not "
         "loaded|nvmlerror_{drivernotloaded|librarynotfound}"},
        {kSure, "cuda driver is a stub library|cuda_error_stub_library|could not select device driver"},
        {kLikely, "$no_device & !@nvidia driver on your system is too old"},
        {kLikely, "~0 active drivers & $error"}},
       "No NVIDIA driver[ ({driver_library})] is visible to the process.",
       "Install the driver, start the container with GPU access (`docker run --gpus all`), or move to a GPU node. "
       "nvidia-smi must work in the same place."},
      {"half-operators-disabled",
       {{kSure, "operand types are: & $half & ^no operator|more than one operator & !c10::half|c10::bfloat16"},
        {kSure,
         "no suitable {conversion function|constructor exists|user-defined conversion} & $half & "
         "!c10::half|c10::bfloat16"},
        {kLikely,
         "no operator|no match for operator|invalid operands to binary|no instance of constructor & $half & $error"},
        {kLikely, "operand types are: & $half & @-d__cuda_no_{half|bfloat}"}},
       "The kernel uses operators or conversions of a 16-bit type[ ({half})] that torch's -D__CUDA_NO_... flags turn "
       "off.",
       "Update the package, or add these to nvcc's flags: -U__CUDA_NO_HALF_OPERATORS__ -U__CUDA_NO_HALF_CONVERSIONS__ "
       "-U__CUDA_NO_HALF2_OPERATORS__ -U__CUDA_NO_BFLOAT16_CONVERSIONS__."},
  };
}

}  // namespace opsmith::explain
