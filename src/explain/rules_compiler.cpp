// The host compiler, its flags and the system's headers.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Rule> compiler_rules() {
  using enum Weight;
  return {
      {"host-compiler-missing",
       {{kSure, "cc1plus & cannot execute|error trying to exec|execvp|posix_spawnp"},
        {kSure, "{$compiler}:{$not_a_command|$no_such_file}|not found: $compiler & !which: no|nvcc:"},
        {kSure,
         "{no such file or directory:|unable to execute|error: command} {|/usr/bin/}{$compiler}~ & "
         "$no_such_file|failed: none"},
        {kSure, "-linux-gnu-{gcc|g++|c++|cc}~ & unable to execute|failed: no such file|errno 2"},
        {kSure,
         "command [which, {$compiler}]|failed to find c compiler|no working c++ compiler found|invalidcxxcompiler"},
        {kSure, "no cmake_{cxx|c}_compiler could be found|cmake_{cxx|c}_compiler not set & !@$windows"},
        {kSure,
         "is not a full path|could not find compiler set in environment variable c{xx|c}~ & "
         "^cmake_{cxx|c}_compiler|variable c{xx|c}~ & !@$windows"},
        {kSure,
         "invalid active developer path|no developer tools were found|no acceptable c compiler found|cannot find gcc "
         "or cc|unknown compiler(s)"},
        {kLikely, "failed to preprocess host compiler properties & !@$windows"},
        {kLikely,
         "$included{cstddef|cstdint|cstdlib|cmath|iostream|vector|string|type_traits|memory|algorithm|bits/"
         "c++config.h}~ & $absent & !@$windows"},
        {kLikely, "-lstdc++ & $cannot_link & !-shared"},
        {kSure, "{g++|gcc|clang|clang++}-{$digit|1$digit}: & $not_a_command|$no_such_file & !$error|which: no|nvcc:"}},
       "There is no C++ compiler, or gcc lacks its C++ half[: {compiler} cannot be run].",
       "Install g++ of the same version as gcc (`sudo apt install g++`, `conda install cxx-compiler`, or `xcode-select "
       "--install`), or point CC and CXX at a complete pair."},
      {"host-compiler-too-new",
       {{kSure,
         "unsupported {gnu|clang|microsoft visual studio} version|is greater than the maximum required version by "
         "cuda"},
        {kSure,
         "stl1002|unexpected compiler version, expected cuda|host compiler targets unsupported os|of the host compiler "
         "(apple clang) is not supported"},
        {kSure, "std_function.h & parameter packs not expanded|parameterbündel|435:145|530:146"},
        {kSure,
         "_float{16|32|64|128}|__builtin_{ia32_|dynamic_object_size|is_|operator_}|__is_{array|pointer|function|"
         "reference|const|volatile|object|member|bounded|unbounded|nothrow|convertible|invocable}|__bf16|__type_pack_"
         "element|__reference_{constructs|converts} & ): error & !@$rocm"},
        {kSure, "/bits/floatn & ): error"},
        {kLikely,
         "/include/c++/|/lib/gcc/ & ): error & ~identifier~|expected a|type name is not allowed|user-defined literal & "
         "!$absent"},
        {kLikely, "cudafe++ died with status 0xc0000005"}},
       "The host compiler[ ({host})][ (libstdc++ {libstdcxx})][ from Visual Studio {visual_studio}] is newer than this "
       "nvcc accepts or can parse[: its limit is version {host_limit}].",
       "Use an older host compiler (set CC, CXX and CUDAHOSTCXX, or nvcc's -ccbin; on Windows, an older Visual Studio "
       "toolset through vcvars_ver) or a newer toolkit. `opsmith exec -- COMMAND` picks a pair that fits."},
      {"host-compiler-too-old",
       {{kSure, "-std={c|gnu}++ & unrecognized command|$unknown_option|invalid value & !nvcc fatal"},
        {kSure,
         "too old version of {gcc|clang|msvc}|need gcc {$digit}|is less than the minimum required version by "
         "cuda|requires at least {gcc|clang}"},
        {kSure,
         "requires the language dialect cxx|stl1001|does not support c++{17|20}|{gcc|g++|clang} version & requires the "
         "language|stl1001|does not support|too old|or later|or higher|or newer|at least & ^$error"},
        {kSure,
         "$included{filesystem|optional|variant|string_view|charconv|concepts|span|bit|compare|ranges|version|numbers|"
         "source_location}~ & $absent & !@$windows"},
        {kSure,
         "$standard_needed & @your compiler & @may be abi-incompatible|flag is not supported with the configured host "
         "compiler"},
        {kSure, "$standard_needed & @flag is not supported with the configured host compiler & @nvcc warning"},
        {kLikely, "-march=|-mavx512|-mamx & bad value|unrecognized command"}},
       "The host compiler is older than torch or the C++ standard[ ({standard})] needs.",
       "Install a newer one (`conda install cxx-compiler`, or a gcc-toolset), set CC and CXX, and check that c++ as "
       "well as gcc resolves to it. `opsmith exec -- COMMAND` picks the one that fits."},
      {"cxx-standard-too-low",
       {{kSure, "$standard_needed & $error"},
        {kSure, "only available with -std=|requires compiler flag /std:c++|must be enabled with the -std & $error"},
        {kSure, "require{|s} at least /std:c++ & error c"},
        {kLikely, "$compiler_error & ~std~ & @{$standard_note}"},
        {kLikely,
         "std has no member {$newest_std}~|{$newest_std}{|:} is not a member of std|{$newest_std} in namespace std & "
         "@std{=|:}{c|gnu}++{11|14|17}"},
        {kLikely,
         "std has no member {$newer_std}|{$newer_std} is not a member of std|{$newer_std} in namespace "
         "std|{$newer_std}: is not a member of std & @std{=|:}{c|gnu}++{11|14}"}},
       "The build passes a lower -std= than the headers need[ ({standard})].",
       "Update the package, or raise the flag in its build script, for nvcc as well as for the host compiler. The last "
       "-std= on a command counts."},
      {"glibc-headers-too-new",
       {{kSure, "{cospi|sinpi|rsqrt}{|f}~ & exception specification|different exception|mathcalls.h|noexcept & $error"},
        {kSure, "bits/math-vector.h & $error"}},
       "This glibc declares maths functions[, such as {maths},] in a way that clashes with the toolkit's headers.",
       "Use a newer toolkit, or build against an older sysroot (`conda install sysroot_linux-64=2.28` with conda's "
       "compiler) or in an older container."},
      {"system-headers-missing",
       {{kSure, "$included{$libc_header|$posix_header} & $absent & !@$windows"},
        {kSure, "crt{1|i|n}.o|-l{c|m|pthread|dl|rt}~ & cannot find|cannot open|$no_such_file & $linker"},
        {kSure, "no include path in which to search for"}},
       "The C library's own development files are absent[: {word} was not found].",
       "Install them (libc6-dev or glibc-devel, or conda's sysroot_linux-64), or build on a node that has them."},
      {"python-headers-missing",
       {{kSure, "$included{python.h|pyconfig.h|patchlevel.h|x86_64-linux-gnu/python3} & $absent"},
        {kSure, "python3{|$digit|1$digit}{|t|_d}.lib|-lpython3 & $cannot_link & !-shared"},
        {kSure, "could not find python & _include_dirs|development|_libraries & ^cmake error"},
        {kSure, "python dependency not found & $error"}},
       "The interpreter's development files (Python.h, or its import library) are absent[: {python_file} was not "
       "found].",
       "Install them for that exact Python version[: `sudo apt install python{python}-dev`]. On Windows, an embedded "
       "Python needs the include and libs folders of a full one."},
      {"openmp-missing",
       {{kSure, "$included{omp.h} & $absent"},
        {kSure,
         "-fopenmp & unsupported {option|argument}|unrecognized command|unknown argument|$unknown_option & $error & "
         "!nvcc fatal"},
        {kSure,
         "-l{omp|gomp|iomp5}~|library {omp|gomp}~|libgomp.spec|{libomp|vcomp|libiomp5md}.lib & $cannot_link|cannot "
         "read spec & !-shared"},
        {kSure, "could not find openmp & ^cmake error"},
        {kLikely, "{undefined symbol:|undefined reference to|flat namespace} {|_}{omp_|gomp_|__kmpc_}"},
        {kSure, "cannot find lib{omp|gomp|iomp5}. & $linker"}},
       "The compiler has no OpenMP support, header (omp.h) or runtime[: {word}].",
       "Install libomp (`sudo apt install libomp-dev`, or `brew install libomp`), use gcc, or build without -fopenmp."},
      {"simd-flags-mismatch",
       {{kSure, "target specific option mismatch|requires target feature|needs isa option|needs target feature"},
        {kSure, "always_inline & _mm{|256|512}_ & $error"},
        {kLikely, "_mm{|256|512}_|__m{256|512} & $undeclared"},
        {kLikely, "immintrin.h|x86intrin.h|cpuid.h & $absent & $included{immintrin|x86intrin|cpuid}"}},
       "The source uses vector intrinsics[, such as {intrinsic},] that the -march flags do not enable.",
       "Make the flags and the SIMD macro agree: add the instruction set (-march=native, -mavx2, -mavx512f), or drop "
       "the macro (such as -D__AVX512__)."},
      {"msvc-not-on-path",
       {{kSure, "microsoft visual c++ & is required|or greater"},
        {kSure,
         "command [where, cl|cannot find compiler cl.exe|msvc is required to load|unable to find vcvarsall|compiler: "
         "cl is not found"},
        {kSure,
         "~cl{|.exe}~ & $not_a_windows_command|command cl{|.exe} failed: none|command cl{|.exe} failed: [winerror "
         "2|$no_windows_file & !error checking compiler"},
        {kSure,
         "could not find any instance of visual studio|unable to find a compatible visual studio|couldn't find visual "
         "c++ build tools"},
        {kSure, "no cmake_{cxx|c}_compiler could be found|cmake_{cxx|c}_compiler not set & @$windows"},
        {kLikely,
         "createprocess failed|createprocess: the system cannot & @error checking compiler version for cl & !^/nvcc"},
        {kLikely, "error: command cl{|.exe} failed & !exit {code|status}"},
        {kLikely, "error: [winerror 2] & @error checking compiler version for cl"}},
       "Microsoft's C++ compiler (cl.exe) is not installed, or not visible in this shell.",
       "Install the Visual Studio Build Tools with \"Desktop development with C++\", and build from the x64 Native "
       "Tools prompt."},
      {"windows-sdk-missing",
       {{kSure,
         "$included{corecrt|crtdefs.h|basetsd.h|windows.h|winsock2.h|io.h|winapifamily.h|sdkddkver.h|$libc_header} & "
         "c1083"},
        {kSure, "{kernel32|ucrt|libucrt|ucrtd|user32|uuid|advapi32|msvcrt|msvcprt|libcmt}.lib & $cannot_link"},
        {kSure, "lnk1158|msb8036|cannot run rc.exe|rc pass 1 & lnk1158|msb8036|cannot run|failed"}},
       "cl runs, but the Windows SDK's or the C runtime's files are not found[: {word}].",
       "Add the Windows SDK in the Visual Studio Installer, and build from the x64 Native Tools prompt."},
      {"msvc-narrowing",
       {{kSure, "~c239{7|8}~ & !warning"},
        {kSure, "requires a narrowing conversion|invalid narrowing conversion & $error & @$windows"}},
       "MSVC rejects a narrowing conversion in braces[ ({msvc_code})] that gcc only warns about.",
       "Update the package, or add a static_cast to each value that the lines name. For DeepSpeed's ops, `opsmith "
       "enable` needs no such build."},
      {"posix-only-on-windows",
       {{kSure, "$included{$posix_header|libaio.h|cufile.h} & $absent & @$windows"},
        {kSure, "{pre-compile|jit load the} {async_io|gds} & @$windows"},
        {kSure, "d8021|is only supported on posix platforms"},
        {kSure,
         "{aio|cufile}.lib & $cannot_link & @building deepspeed.ops.{aio|gds}|building extension module "
         "{async_io|gds}"},
        {kSure, "{pthread|stdc++|~m|~dl|~rt|gomp}.lib & lnk1181|lnk1104"},
        {kLikely, "__attribute__|__builtin_|ssize_t|posix_memalign|__asm__|__int128|__restrict__ & error c{2|3|4}"},
        {kLikely,
         "no module named {fcntl|resource|pwd|grp|termios}~|module os has no attribute "
         "{sysconf|fork|uname|getuid|geteuid}"}},
       "A Windows build reached something that is only for Unix[: {word}][, for {flag}].",
       "Turn that op off (for DeepSpeed, set DS_BUILD_AIO=0 and DS_BUILD_GDS=0, or DS_BUILD_OPS=0), use a Windows "
       "wheel, or build under WSL."},
  };
}

}  // namespace opsmith::explain
