// The package, and what it needs from Python, torch and other kits.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Rule> package_rules() {
  using enum Weight;
  return {
      {"torch-cpu-only",
       {{kSure, "$included{c10/cuda/impl/cuda_cmake_macros.h} & $absent & !@$rocm"},
        {kSure, "-l{c10_cuda|torch_cuda}|{c10_cuda|torch_cuda}.lib & $cannot_link & !-shared"},
        {kSure, "torch not compiled with cuda enabled|pytorch is not linked with support for cuda"},
        {kSure, "cuda_home environment variable is not set|cuda_home does not exist & @$cpu_torch"},
        {kSure,
         "nonetype object has no attribute split & "
         "^torch.version.cuda|assert_no_cuda_mismatch|check_cuda_torch_binary"},
        {kSure, "lib{c10_cuda|torch_cuda}.so & $unloadable & @$cpu_torch & !@$linker"},
        {kLikely, "nonetype & error: & ^_check_cuda_version|check_cuda_torch_binary"}},
       "The extension needs CUDA, but this torch was built without it[: {torch_cuda_file} is missing].",
       "Install a CUDA build of torch (`python -c \"import torch; print(torch.version.cuda)\"` must not print None), "
       "then rebuild."},
      {"torch-api-changed",
       {{kSure,
         "$included{thc/|th/|thcunn/|aten/|c10/|caffe2/|torch/csrc/|torch/headeronly/|torch/nn/} & $absent & "
         "!cuda_cmake_macros"},
        {kSure, "deprecatedtypeproperties & $error"},
        {kSure,
         "~at_{check|error|assertm}~|~thc{state|udacheck|udamalloc|ceildiv|udatensor|udablas|_}|~thargcheck & "
         "$undeclared"},
        {kLikely,
         "~{at|c10|torch}::|namespace {at|c10|torch}~|member of {at|c10|torch}~ & $no_member|$undeclared|no matching "
         "function|cannot convert|no suitable|no instance of overloaded & $error"},
        {kLikely, "torch.utils.ffi is deprecated"}},
       "The C++ source uses a header or a call that this torch does not have[: {torch_name}][: {missing_name}].",
       "Update or port the extension, or install the torch version that it was written for.[ For {old_type}, write "
       "tensor.scalar_type() in place of tensor.type().]"},
      {"python-dependency-incompatible",
       {{kSure, "cannot import name & from $dependency & !partially initialized|name _c~"},
        {kSure, "no module named {$dependency}. & !torch._c~|numpy._core|numpy.core._multiarray"},
        {kSure, "module $dependency & has no attribute & attributeerror & !partially initialized"},
        {kSure,
         "was removed in the numpy|pydanticimporterror|pydanticusererror|no module named "
         "{pkg_resources|distutils|imp}~"},
        {kLikely, "cannot import name & site-packages|dist-packages & !partially initialized|$native_name"},
        {kLikely, "attributeerror: & fieldinfo object|attributeerror: module & !partially initialized|_cuda|._c~"}},
       "Python code uses[ {python_name},] a name that the installed version of a dependency[ ({module})] does not "
       "have.",
       "Upgrade the package that imports it, or pin the dependency to a version that has it."},
      {"numpy-abi-mismatch",
       {{kSure,
         "numpy.{core|_core}.{multiarray|umath} failed to import|numpy.{dtype|ndarray|ufunc} size changed|module "
         "compiled against a{pi|bi} version"},
        {kSure, "numpy is not available|_array_api not found & @compiled using numpy 1|failed to initialize numpy"},
        {kLikely, "compiled using numpy 1.x cannot be run & @importerror|attributeerror: _array_api"},
        {kLikely, "no module named numpy._core"}},
       "A module was compiled against another major version of NumPy than the one installed.",
       "Upgrade or rebuild that module, or pin NumPy: `pip install \"numpy<2\"` for a module built with 1.x."},
      {"ninja-missing",
       {{kSure,
         "ninja is required to|due to ninja not being installed|unable to find a build program corresponding to ninja"},
        {kSure,
         "ninja:$not_a_command|not found: ninja|{no such file or directory|permission denied}: ninja~|ninja "
         "$not_a_windows_command|could not detect ninja"},
        {kLikely, "no module named ninja|command [ninja, --version]"}},
       "The build needs ninja and cannot run it. Often it is installed, but not on the worker's PATH.",
       "Run `pip install ninja`, and put the environment's bin folder on PATH on every node."},
      {"libaio-missing",
       {{kSure, "{pre-compile|jit load the} async_io & !@$windows"},
        {kSure, "$included{libaio.h} & $absent & !test.c & !@$windows"},
        {kSure, "-laio & $cannot_link & ^failed:|async_io_op|deepspeed_aio & !-shared"},
        {kLikely, "undefined symbol: io_{pgetevents|submit|setup|getevents|queue}"}},
       "The asynchronous I/O op was asked for, and libaio's development files are absent.",
       "Install them (`sudo apt install libaio-dev`, libaio-devel, or conda's libaio), or set DS_BUILD_AIO=0 if you do "
       "not offload to disk."},
      {"cutlass-missing",
       {{kSure, "$included{cutlass/|cute/} & $absent"},
        {kSure,
         "unable to locate cutlass|does not contain cutlass headers|cutlass submodule not found|please specify the "
         "cutlass repo|cutlass is missing"},
        {kSure, "{pre-compile|jit load the} evoformer_attn & @cutlass"},
        {kLikely,
         "cutlass & $no_such_file|does not exist|does not contain a cmakelists|not an existing directory|no module "
         "named & ^$error & !.o~|.obj~|.cu~"}},
       "The CUTLASS headers are absent[ ({cutlass_header})]: no path was given, or the submodule is empty.",
       "Run `git submodule update --init --recursive` in the checkout, or install CUTLASS and set CUTLASS_PATH."},
      {"extra-sdk-missing",
       {{kSure,
         "$included{nvinfer|nvonnxparser|nvcaffeparser|cudnn|nccl|oneapi/"
         "|ccl.h|mpi.h|cusparselt|cutensor|nvshmem|optix|nvcuvid|dnnl|mkl.h|sycl/|cl/sycl} & $absent"},
        {kSure, "-l{|:lib}$kit|{$kit}.lib & $cannot_link & !-shared"},
        {kSure, "could not find $kit|provided by $kit|{$kit}_{library|include_dir} & ^cmake error"},
        {kSure,
         "{could not find any|cannot find|can't find|unable to find|didn't find} $kit|{$kit} {library|headers} not "
         "found & ^$error"},
        {kLikely, "no module named {tensorrt|oneccl_bindings|torch_ccl}"}},
       "A kit that is not part of the CUDA toolkit was not found[: {word}].",
       "Install its development files (TensorRT, cuDNN, NCCL and oneCCL each come apart) and give the build their "
       "folders in CPATH and LIBRARY_PATH, or turn that feature off."},
      {"triton-version-unsupported",
       {{kSure,
         "untested triton version|please install triton|requires triton|triton is {required|not installed}|cannot find "
         "a working triton"},
        {kSure, "{pre-compile|jit load the} {sparse_attn|fp_quantizer} & @untested triton|please install triton"},
        {kSure, "no module named triton~ & !triton. & !^matching triton is not available"},
        {kLikely, "no matching distribution found for triton|tritonmissing"}},
       "The op will not load, because Triton is absent or not a version that it accepts[ (found {triton})].",
       "Update the package, or install a triton that the message names. For DeepSpeed's FP quantizer, `opsmith enable` "
       "needs no Triton."},
      {"source-file-missing",
       {{kSure, "missing and no known rule to make it|no rule to make target & .{c|cc|cpp|cxx|cu|h|hpp|cuh}~"},
        {kSure, "cannot find source file|cannot open source file & ^cmake error|c1083|c1xx"},
        {kSure,
         "{cc1plus|cc1|c1xx|clang|clang++|gcc|g++|c++}: {$error|$fatal_error} & $no_such_file & .{c|cc|cpp|cxx|cu}~ & "
         "!$output_file"},
        {kLikely,
         "filenotfounderror|error: [errno 2]|can't copy & .{c|cc|cpp|cxx|cu|h|cuh|txt|md|pyx}~ & "
         "@$packaging|cpp_extension.py"},
        {kLikely,
         "does not contain a cmakelists.txt|which is not an existing directory|package directory & ^cmake error|does "
         "not exist & !cutlass"},
        {kLikely,
         ".{h|hpp|cuh|inl|inc}:$no_such_file|.{h|hpp|cuh|inl|inc} file not found & "
         "!test.c|torch/extension.h|pybind11/|numpy/"}},
       "A file of the package[, {source_file},] is absent from the archive or the checkout, or from the include path.",
       "Use another release, or build from a complete checkout (`git submodule update --init --recursive`). If the "
       "file is another library's, install that library's development package."},
      {"build-isolation-no-torch",
       {{kSure, "no module named torch~ & !torch. & @$packaging"},
        {kSure, "unable to pre-compile ops without torch installed"},
        {kLikely,
         "{pytorch|torch} {is required|must be installed|is not installed|not found}|install {pytorch|torch} "
         "{first|before}|unable to import torch & $error & @$packaging"}},
       "The setup script imports torch, and the build's environment does not have it.",
       "Install torch first, then the package with `pip install --no-build-isolation`. `opsmith wheel SOURCE` builds "
       "it that way."},
      {"wheel-platform-mismatch",
       {{kSure,
         "is not a supported wheel on this platform|wheel for the current platform|wheel is compatible with|has no "
         "wheels with a matching"},
        {kSure,
         "dependency is incompatible with the current platform|only has wheels for|with a matching {python|platform}"},
        {kSure, "module was compiled for python|module use of python3|incompatible architecture|wrong elf class"},
        {kLikely, "is not a valid win32 application|invalid elf header|undefined symbol: {_py|py}"}},
       "The wheel[ {wheel}] was made for another Python version, system or processor.",
       "Pick the wheel whose tags are among those that `pip debug --verbose` lists, or switch to the Python that it is "
       "for."},
      {"extension-not-built",
       {{kLikely, "no module named & $native_name & !torch._c~ & ^$error & !^_import_module_from_library"},
        {kLikely, "cannot import name $native_name|name _c is not defined|has no attribute _c~"},
        {kLikely,
         "not compiled with {gpu|cuda} support|need to compile c++ extensions|was compiled without gpu "
         "support|implementation for device cuda"},
        {kLikely, "{wasn't|was not} {build|built} with cuda support|operator wasn't built & !@xformers was built for"},
        {kLikely, "--cuda_ext|--cpp_ext|cuda extension{|s} {not|is not|are not} {installed|built|available} & $error"}},
       "Only the Python half of the package is installed: its compiled module[ {module}] was never built.",
       "Reinstall it with its option for building extensions, and with torch and a toolkit visible (`opsmith exec -- "
       "pip install --no-build-isolation .`). For apex, set APEX_CPP_EXT=1 and APEX_CUDA_EXT=1. Do not run from inside "
       "the source folder."},
  };
}

}  // namespace opsmith::explain
