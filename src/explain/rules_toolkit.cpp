// The CUDA toolkit is absent, incomplete or of the wrong version.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Rule> toolkit_rules() {
  using enum Weight;
  return {
      {"cuda-home-missing",
       {{kSure,
         "cuda_home environment variable is not set|cuda_home does not exist|cuda_home is {not set|none}|cuda was not "
         "found on the system"},
        {kSure,
         "could not find nvcc, please set|failed to find nvcc|no cmake_cuda_compiler could be "
         "found|cuda_toolkit_root_dir not found"},
        {kSure,
         "specify cuda_toolkit_root_dir|could not find {`nvcc` executable in any|cuda root directory}|no cuda toolset "
         "found"},
        {kSure,
         "nvcc binary could not be located|cuda_home not found|cannot find cuda_home|no cuda toolkit {found|was "
         "found}"},
        {kSure, "bare_metal_version & is not defined|referenced before|not associated"},
        {kSure,
         "nonetype and str & "
         "^cuda_home|cuda_dir|get_cuda_bare_metal_version|get_nvcc_cuda_version|installed_cuda_version"},
        {kLikely, "nonetype & error: & @nvcc was not found|cuda_home=none"},
        {kLikely,
         "could not find {cuda |cudatoolkit}(missing|cuda toolkit not found|cannot find the cuda libraries & ^cmake "
         "error"},
        {kLikely,
         "nvcc:$not_a_command|not found: nvcc|nvcc $not_a_windows_command|no such file or directory: nvcc|nvcc: "
         "$no_such_file"},
        {kLikely,
         "nvcc was not found|nvcc not found|{cannot|could not|unable to} find {nvcc|cuda~|the cuda toolkit} & ^$error"},
        {kLikely, "libdevice not found at & $error"},
        {kLikely, "~cuda~ & ^cmake error & @looking for a cuda compiler - notfound"}},
       "No CUDA toolkit was found: there is no nvcc. A driver and a GPU build of torch do not include one.",
       "Install a toolkit with the major version of torch's CUDA[ ({torch_cuda})] and set CUDA_HOME to its folder, or "
       "use a prebuilt wheel. `opsmith exec -- COMMAND` finds a toolkit that is installed, or says which to get."},
      {"cuda-home-wrong",
       {{kSure,
         "/nvcc{~|.exe} & $no_such_file|nvcc{|.exe}:$not_a_command|nvcc not found at|not a directory|$no_windows_file "
         "& !fatal|.cu~|cc1plus|-gencode|which:"},
        {kSure, "nvcc{|.exe} & is not a full path to an existing compiler|could not find compiler set in environment"},
        {kSure,
         "is not a full path to an existing compiler tool|could not find compiler set in environment variable cudacxx "
         "& ^cmake_cuda_compiler|cudacxx"},
        {kSure, "could not find {nvcc|`nvcc`} executable in path specified by"},
        {kSure,
         "$no_windows_file & filenotfounderror & "
         "^get_cuda_bare_metal_version|installed_cuda_version|_check_cuda_version|get_cuda_version"},
        {kLikely, "createprocess failed|createprocess: the system cannot & ^/nvcc"},
        {kLikely, "couldn't find cuda library root"}},
       "A toolkit's location is set, but there is no nvcc[ at {nvcc}]. A stray colon, a runtime-only image or an "
       "environment without the compiler does this.",
       "Set CUDA_HOME to the one folder that holds bin/nvcc (it is not a list, like PATH), or install the compiler "
       "there. `opsmith report` lists the toolkits on a machine."},
      {"cuda-torch-version-mismatch",
       {{kSure, "mismatches the version that was used to compile|cudamismatchexception:"},
        {kSure,
         "does not match the version torch was compiled with & !since the apis|ds_skip_cuda_check|accepting "
         "this|allowing this"},
        {kSure,
         "unable to compile cuda/cpp extensions without a matching|does not match the version used to compile pytorch"},
        {kSure, "cuda version & ~torch~|pytorch & {must|does not|doesn't} match|is different from & error:"}},
       "The toolkit's CUDA version[ ({toolkit_cuda})] is not the one that torch was built with[ ({torch_cuda})].",
       "Point CUDA_HOME at a toolkit that matches torch.version.cuda[ ({torch_cuda})], or install the torch build for "
       "the toolkit[ (CUDA {toolkit_cuda})]. `opsmith exec -- COMMAND` picks a matching toolkit if there is one."},
      {"cuda-toolkit-too-old",
       {{kSure, "value c++ & is not defined for option"},
        {kSure,
         "nvcc fatal & unknown option & "
         "generate-dependencies-with-compile|-threads|-t~|-md~|-mf~|forward-unknown|split-compile|compress-mode|"
         "extended-lambda|allow-unsupported|static-global|device-entity|list-gpu|diag-suppress|-std"},
        {kSure,
         "$included{cuda_bf16.h|cuda_pipeline|cuda/barrier|cuda/pipeline|cooperative_groups/} & $absent & "
         "@$cuda_before_bfloat & !@$rocm"},
        {kSure, "$included{cuda_fp8.h} & $absent & @$cuda_before_fp & !@$rocm"},
        {kSure, "$included{cuda_fp4.h|cuda_fp6.h} & $absent & @$cuda_before_narrow_fp & !@$rocm"},
        {kSure,
         "only supported on cuda 1|cuda versions below|requires cuda 1|requires cuda >=|cuda {11|12|13}.{$digit} or "
         "{higher|later|newer|above} is required & $error"},
        {kSure, "requires the language dialect cuda|cuda_standard is set to invalid value"},
        {kLikely, "{cuda|nvcc} version & too old|or higher|or later|or newer|at least & $error & !driver"},
        {kLikely,
         "__nv_fp8|__nv_fp4|cuda_r_8f_|cuda_r_16bf|cublas_compute_|cutensormap|cudalaunchattribute|cudalaunchkernelex "
         "& $undeclared"},
        {kLikely, "ptxas too old & $error"},
        {kLikely, "requires cuda {$digit} & or {above|higher|later|newer} & ^cmake error"}},
       "The nvcc in use is too old for this source[: it lacks {standard}][: it lacks {cuda_header}][: it lacks "
       "{flag}]. An old /usr/bin/nvcc that comes first on PATH often does this.",
       "Install a newer toolkit, set CUDA_HOME to it and put its bin folder first on PATH, or build with `opsmith exec "
       "-- COMMAND`."},
      {"cuda-api-removed",
       {{kSure, "cuda{deviceprop|pointerattributes} & $no_member"},
        {kSure,
         "namespace {cub|thrust} has no member|is not a member of {cub|thrust}~|in namespace {cub|thrust}~ & $error & "
         "!@$rocm"},
        {kSure,
         "texture is not a template|no template named texture|surface is not a template|texture does not name a type"},
        {kSure,
         "cuda{bind|unbind}texture|cudabindsurface|texturereference|cudathread{synchronize|exit}|cusparse{s|d|c|z}{"
         "csrmm|csrmv|csr2csc|csrsv|csrgemm|gemmi|csr2dense} & $undeclared & !@$rocm"},
        {kSure,
         "cuctxcreate|cudamem{advise|prefetchasync}|cudagraph{getedges|adddependencies}|cudastreamgetcaptureinfo|"
         "cudamemlocation & too few arguments|no suitable constructor|could not convert|is incompatible with & $error"},
        {kSure, "{cuda|cuda::}nvtoolsext|failed to find nvtoolsext & ^cmake error"},
        {kSure,
         "$included{nvtoolsext|math_functions.hpp|texture_fetch_functions.h|cuda_texture_types.h} & $absent & "
         "@$cuda_thirteen"},
        {kLikely,
         "__shfl{|_up|_down|_xor}~|instruction {shfl|vote} without .sync & $undeclared|is not supported on .target & "
         "!@$rocm"},
        {kLikely,
         "cub::|thrust::|cusparsesolveanalysisinfo|csrsv2info_t|cufft_{parse_error|license_error|incomplete_parameter} "
         "& $undeclared|$no_member & !@$rocm"}},
       "The source uses a name that this CUDA toolkit no longer has[: {missing_name}].",
       "Update the package, or build with the toolkit's previous major version."},
      {"cuda-install-mixed",
       {{kSure, "unsupported .version & !cuda error|cumodule|jit compil|ptxas application"},
        {kSure,
         "cuda compiler and cuda toolkit headers are incompatible|version of cub in your include path is not "
         "compatible"},
        {kSure, "findcuda says cuda version is|found two conflicting cuda installs|newer than toolkit"},
        {kSure, "ptxas fatal & is not defined for option gpu-name & @nvcc & !@triton"},
        {kSure, "nvlink {fatal|error}|fatbinary fatal & version|abi"},
        {kSure, "cicc{|.exe}: & unknown command line argument|unrecognized"},
        {kSure, "cudafe++|command-line error & invalid option"},
        {kSure, "__cudalaunch & passed 2 arguments|requires 2 arguments|was not declared"},
        {kLikely, "{cicc|ptxas|cudafe++|fatbinary|nvlink}:$not_a_command"},
        {kLikely, "namespace thrust::cub has no member"}},
       "Parts of one compilation (nvcc, ptxas, the headers) come from different toolkit versions[: the PTX is version "
       "{ptx}, and ptxas knows {ptxas}].",
       "Use one complete toolkit. Remove the stray parts and include paths, or pin all of conda's or PyPI's CUDA "
       "packages to one version."},
      {"cuda-header-missing",
       {{kSure, "$included$cuda_header & $absent & !@$rocm"},
        {kLikely,
         "could not find any cuda.h|cannot find cuda.h|could not find cudatoolkit (missing: cudatoolkit_include"}},
       "The toolkit's header[ {cuda_header}] is not installed, or not on the include path.",
       "Install that component's development package (such as libcusparse-dev or cuda-cudart-dev), or add its folder "
       "to CPATH. In conda that is targets/x86_64-linux/include. `opsmith exec -- COMMAND` presents such a toolkit in "
       "the usual layout."},
      {"cuda-library-missing",
       {{kSure, "-l{|:lib}$cuda_library & $cannot_link & !-lcufile|-shared|skipping incompatible"},
        {kSure, "-lcufile & $cannot_link & ^failed: & !-shared"},
        {kSure, "{$cuda_library}{|_static|lt}.lib & $cannot_link & !cufile.lib"},
        {kSure, "lib{$cuda_library}{|_static}.{so|a} & needed by & missing and no known rule|no rule to make"},
        {kSure, "library $cuda_library & not found & $linker"},
        {kLikely, "cuda_{$cuda_library}_library|cuda::$cuda_library|missing: cuda_cudart & ^cmake error"}},
       "The linker cannot find a library of the toolkit[: {word}].",
       "Install its development package, or add its folder to LIBRARY_PATH (LIB on Windows). conda uses lib, not "
       "lib64, and PyPI's packages lack the unversioned names. `opsmith exec -- COMMAND` mends both."},
      {"driver-stub-missing",
       {{kSure, "-lcuda~|-l:libcuda.so|-lnvidia-ml & $cannot_link & !-shared|skipping incompatible"},
        {kSure, "libcuda.so cannot found & !@found no nvidia driver"},
        {kLikely, "cuda_cuda_library|cuda::cuda_driver|cuda_driver_library & ^cmake error"},
        {kLikely, "undefined reference to cu & @libcuda.so.1, needed by & !cufile"}},
       "The linker cannot resolve -lcuda: there is no unversioned libcuda.so on its path.",
       "Add the toolkit's stubs: `export LIBRARY_PATH=\"$CUDA_HOME/lib64/stubs:$LIBRARY_PATH\"`. Never put them on "
       "LD_LIBRARY_PATH."},
      {"rocm-port-broken",
       {{kSure, "$included{$cuda_header} & $absent & @$rocm"},
        {kSure, "_hip.{h|cpp|cuh}:|.hip:|/hip/amd_detail/ & $compiler_error & !$absent"},
        {kLikely,
         "$compiler_error & cuda|__nv_|cublas|~hip|rocblas|__shfl|in asm|invalid instruction|cooperative_groups & "
         "@$rocm & !$absent"},
        {kLikely, "$included{hip/|hipblas|rocblas|hipsparse|hiprand|rocrand} & $absent"},
        {kLikely, "hipify & error: & !$absent"},
        {kLikely,
         "unsupported option|unknown argument|unrecognized command & "
         "-gencode|--use_fast_math|--expt-|--threads|-xptxas & @$rocm"},
        {kLikely, "-l$cuda_library|/bin/nvcc & $cannot_link|$no_such_file & @$rocm"}},
       "This is a ROCm build, and it reached code that is only for CUDA or was not fully translated to HIP[: "
       "{cuda_header}][: {missing_name}].",
       "Use a release that supports this ROCm version, or turn that op off."},
  };
}

}  // namespace opsmith::explain
