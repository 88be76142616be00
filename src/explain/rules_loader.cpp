// It was built, but does not load or run.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Rule> loader_rules() {
  using enum Weight;
  return {
      {"runtime-library-not-found",
       {{kSure, "$unloadable & {:|(|library|load}lib & !libcuda.so|libnvidia-ml|torch_extensions"},
        {kSure, "dll load failed & !$no_procedure|not a valid win32|too long|paging file & !@$build_stopped"},
        {kSure,
         "winerror 126]|(or one of its dependencies)|library not loaded:|loadlibrary failed with error 126 & "
         "!nvcuda.dll"},
        {kLikely,
         "$unloadable & !libcuda.so|libnvidia-ml|nvcuda.dll|torch_extensions & !^_import_module_from_library & "
         "!@$build_stopped"},
        {kLikely,
         ".so{|.} not found in the system path|could not locate {cudnn|zlibwapi|cublas}|unable to load any of|.dll is "
         "not found or cannot be loaded"},
        {kSure, "failed to open {|lib}nvrtc-builtins"},
        {kLikely, "cuda setup failed despite gpu & @required library version not found|libcudart.so not found"}},
       "The extension[ {imported}] is there, but a library that it needs[, {library},] cannot be found as it loads.",
       "Install that exact version of the library and add its folder to LD_LIBRARY_PATH (on Windows, "
       "os.add_dll_directory), or use a build made for the CUDA that is installed. If the library is torch's, import "
       "torch first."},
      {"cuda-library-shadowed",
       {{kSure,
         "{version|in file} lib{nvjitlink|cublas|cudnn|cudart|cusparse|cusolver|cufft|nvrtc|cupti|nccl} & undefined "
         "symbol|not defined in file|not found"},
        {kSure,
         "$undefined{__nvjitlink|nvjitlink|cublas|cudnn|cusparse|cusolver|nccl|cupti|nvrtc|cufft|cuda{graph|get|launch|"
         "stream|mem|library}}"},
        {kSure, "lib{cublas|cudnn|cusparse|cusolver|cufft} & undefined symbol & !$undefined$torch_symbol"},
        {kLikely, "cudnn version incompatibility|loaded runtime cudnn library"},
        {kLikely, "but jax was built against version & which is newer"}},
       "The loader took an older copy of a CUDA library[ ({older_library})], which lacks a symbol that another needs[: "
       "{symbol}].",
       "Take the older toolkit out of LD_LIBRARY_PATH (try `unset LD_LIBRARY_PATH`), or put the matching copy first."},
      {"torch-abi-mismatch",
       {{kSure, "$undefined$torch_symbol"},
        {kSure, "undefined symbol & {3c10|2at6tensor|5torch}"},
        {kSure, "$no_procedure & dll load failed|winerror 127|entry point|error loading"},
        {kSure,
         "winerror 127]|{pytorch|cuda|hip} version mismatch! deepspeed ops|operator torchvision::nms does not exist"},
        {kSure, "were compiled with different cuda|couldn't load custom c++ ops"},
        {kLikely, "{wasn't|was not} {build|built} with cuda support|operator wasn't built & @xformers was built for"},
        {kSure, "undefined symbol: {at|c10|torch|caffe2}::"},
        {kLikely, "undefined reference to {at|c10|torch}:: & __cxx11|std::string"}},
       "The binary[ {imported}] was built for another torch version[ ({built_for})] or C++ string ABI[: this torch "
       "lacks {symbol}].",
       "Install the build that matches this torch, or rebuild it: `pip install --force-reinstall --no-deps "
       "--no-cache-dir --no-build-isolation PACKAGE`. Clear TORCH_EXTENSIONS_DIR too."},
      {"glibcxx-too-old",
       {{kSure,
         "version {glibcxx|cxxabi|gcc}_ & not found|required by|libstdc++.so|libgcc_s.so & !undefined reference"},
        {kSure,
         "$undefined{_zst28__throw_bad_array_new_length|_znst15__exception_ptr|__cxa_call_terminate|_zst21__glibcxx_"
         "assert|_zst21ios_base_library|_znst10filesystem|_znst7__cxx11|_zttnst7__cxx11}"},
        {kLikely, "glibcxx_3.4.{2|3}$digit & undefined reference & !@libcufile.so|try using -rpath"}},
       "The libstdc++ that was loaded[, {runtime},] is older than the one that the extension was compiled against[: it "
       "lacks {symbol_version}].",
       "Update that libstdc++ (in conda, `conda install -c conda-forge libstdcxx-ng`), or compile with the "
       "environment's own compiler."},
      {"glibc-too-old",
       {{kSure, "version glibc_ & not found|required by|lib{c|m}.so.6 & !undefined reference"},
        {kSure, "$undefined{__libc_single_threaded|__isoc23_}"},
        {kLikely, "glibc_2.{2|3|4}$digit & undefined reference & !@libcufile.so|try using -rpath"}},
       "The binary needs a newer glibc[ ({symbol_version})] than this system has.",
       "Build it from source, take a wheel made for older systems, or use a newer container. Do not replace the "
       "system's glibc."},
      {"cpu-instruction-unsupported",
       {{kSure,
         "illegal instruction|illegal hardware instruction|~sigill~|0xc000001d|-1073741795|3221225501|trap invalid "
         "opcode & !cuda error|was encountered"},
        {kSure, "{return code =|exitcode:|exit code|exit code:|exit status} {-4|132}~"},
        {kSure,
         "ungültiger maschinenbefehl|instruction non permise|instrucción ilegal|недопустимая инструкция|Недопустимая "
         "инструкция|非法指令"},
        {kSure,
         "cpu isa level is lower than required|cpu does not support x86-64-v|which your cpu and/or operating system do "
         "not support"}},
       "The binary uses an instruction that this processor lacks. Often it was built, or cached, on another machine.",
       "Clear the cache of built extensions[ ({extensions_root})] and rebuild here, or build for a lower common level "
       "than -march=native."},
  };
}

}  // namespace opsmith::explain
