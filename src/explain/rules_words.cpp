// The words that rules share, and the values that their texts take from a log.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Word> words() {
  return {
      // Kinds of line.
      {"warning",
       "~warning~|warning:|~warn~|~note:|~note #|~remark~|~w {tensorflow|external}/|falling "
       "back|warnung|avertissement|~aviso~|advertencia|avviso|предупреждение|警告|경고"},
      {"error", "error{:| c| #| lnk| at| in}|exception:|fatal|cmake error|$error_abroad"},
      {"error_abroad", "fehler|erreur|errore|~erro~|ошибка|错误|錯誤|エラー|오류|błąd"},
      {"compiler_error",
       "{$digit|)}:{|fatal |catastrophic }error{:| c| #}|{$digit}: "
       "{fehler|erreur|errore|ошибка|错误|エラー}|schwerwiegender fehler|致命错误"},
      {"fatal_error",
       "fatal error|schwerwiegender fehler|erreur fatale|error fatal|errore fatale|фатальная "
       "ошибка|致命错误|致命的エラー"},
      {"frame", "~file~"},
      {"source", "~raise~|.warn(|.warning("},
      {"digit", "0|1|2|3|4|5|6|7|8|9"},

      // What the system says, in the languages that it says it in. Windows' code pages are given as bytes.
      {"no_such_file",
       "no such file|datei oder verzeichnis nicht gefunden|aucun fichier ou|no existe el {fichero|archivo}|file o "
       "directory non esistente|arquivo ou diretório inexistente|ficheiro ou pasta inexistente|Нет такого файла|Немає "
       "такого файла|没有那个文件|沒有此一檔案|そのようなファイルや|그런 파일이나|nie ma takiego pliku|bestand of map "
       "bestaat niet|böyle bir dosya"},
      {"no_windows_file", "winerror {2|3}]|cannot find the {file|path} specified"},
      {"not_a_command",
       "{|command }not found|{befehl|kommando} nicht gefunden|commande introuvable|no se encontró la orden|команда не "
       "найдена|未找到命令"},
      {"not_a_windows_command",
       "is not recognized|ist entweder falsch geschrieben|n'est pas reconnu|no se reconoce como|не является "
       "внутренней|不是内部或外部命令"},
      {"denied",
       "permission denied|access is denied|keine berechtigung|permission non accordée|permiso denegado|Отказано в "
       "доступе|权限不够"},
      {"killed", "~killed~|getötet|~tué|processus arrêté|Убито|已杀死|強制終了"},
      {"unloadable",
       "cannot open shared object|error loading shared library|could not find module|shared-object-datei nicht "
       "öffnen|ouvrir le fichier d'objet partagé|abrir el {fichero|archivo} del objeto compartido|невозможно открыть "
       "разделяемый|无法打开共享|共有オブジェクトファイルを開けません|.so.{$digit|1$digit}: cannot open"},
      {"no_procedure",
       "procedure|prozedur|procédure|proc\351dure|proc\202dure|proceso "
       "especificado|procedimiento|procedimento|procedura|процедура|指定的程序|プロシージャ|프로시저|"
       "\xb6\xa8\xb5\xc4\xb3\xcc\xd0\xf2|\xf0\xee\xf6\xe5\xe4\xf3\xf0|\xe0\xae\xe6\xa5\xa4\xe3\xe0|"
       "\x83\x76\x83\x8d\x83\x56"},

      // What compilers and linkers say. A colon comes before the header that is missing, and not the one that wants it.
      {"included", ":|source file"},
      {"absent", "$no_such_file|file not found|c1083|{cannot|could not} open source file|$fatal_error"},
      {"undeclared",
       "is undefined|was not declared|has not been declared|undeclared identifier|identifier not found|does not name a "
       "type|unknown type name|~c{2065|3861}~|nicht {deklariert|definiert}|pas été déclaré|no se declaró|нет "
       "декларации|尚未声明"},
      {"no_member",
       "has no member|no member named|is not a member of|no {type|template} named|~c2039~|kein element|pas {de|un} "
       "membre|no es un miembro|не содержит элемента|не является элементом|没有名为|的成员"},
      {"unknown_option",
       "unknown argument|unbekannte kommandozeilenoption|nicht erkannte|non reconnue|no se "
       "reconoce|无法识别|нераспознанный"},
      {"linker", "~ld{|.gold|.lld|.bfd|.exe}:|~mold:|nvlink fatal"},
      {"cannot_link", "$linker|lnk1181|lnk1104|cannot find -l|unable to find library|library not found"},
      {"undefined", "undefined symbol:|symbol not found: _|flat namespace _|: symbol"},
      {"output_file", "opening {dependency|output}|cannot execute|trying to exec"},
      {"standard_needed",
       "c++{14|17|20} or later compatible compiler is required|you need c++{14|17|20} to compile|requires {|at least "
       "}c++{14|17|20}|c++{14|17|20} {|or later |or higher |or newer }is required"},
      {"newer_std",
       "optional|variant|string_view|is_same_v|is_enum_v|nullopt|void_t|byte|enable_if_t|make_unique|clamp|filesystem"},
      {"newest_std", "span|ranges|numbers|bit_cast|source_location|remove_cvref_t|same_as|integral"},
      {"standard_note",
       "{only available from|available only with|erst ab|disponible à partir de|bara tillgänglig från} c++"},
      {"build_stopped",
       "ninja: build stopped|error building extension|error compiling objects|failed with exit "
       "{code|status}|make{|[$digit]}: ***|configuring incomplete|build did not complete|command [ninja, -v|~build "
       "failed."},

      // Names.
      {"compiler", "g++|c++|gcc|cc|clang|clang++"},
      {"cuda_header",
       "cuda{.h|_|/"
       "|gl|typedefs}|cublas|cusparse{.h|_}|cusolver|curand|cufft|cufile|cupti|cucomplex.h|nvrtc|nvml.h|nvtx3/"
       "|nvtoolsext|nvjpeg|nvjitlink|npp|nv/target|thrust/|cub/|crt/"
       "|cooperative_groups|mma.h|driver_types.h|vector_types.h|device_launch_parameters.h|fatbinary_section.h"},
      {"cuda_library",
       "cudart|cudadevrt|curand|cublas|cusparse|cusolver|cufft|cufile|culibos|cupti|nvrtc|nvjitlink|nvtoolsext|nvjpeg|"
       "npp"},
      {"kit", "nvinfer|nvonnxparser|tensorrt|cudnn|nccl|oneccl|ccl|cutensor|nvshmem|mpi"},
      {"libc_header",
       "{features|stdio|stdlib|stddef|stdint|string|math|limits|assert|errno|ctype|time|wchar|locale|float|inttypes|"
       "crypt|sys/types|sys/cdefs}.h|bits/{libc-header|wordsize}|gnu/stubs|{linux|asm}/{errno|limits|types}.h"},
      {"posix_header",
       "{unistd|pthread|dlfcn|sched|strings|getopt|alloca|semaphore|execinfo|cpuid|x86intrin|netdb|termios}.h|sys/"
       "{mman|time|socket|ioctl|resource|wait|syscall|uio|param|file}.h|arpa/|netinet/"},
      {"half", "__half|~half{|2}~|nv_bfloat16"},
      {"real_arch",
       "{20|21|30|32|35|37|50|52|53|60|61|62|70|72|75|80|86|87|88|89|90|100|101|103|107|110|120|121}{|a|f}~"},
      {"torch_symbol",
       "_z{n|nk|nr|nkr|tin|tvn}{2at|3c10|5torch|6caffe2|4c10d}|_zn8pybind116detail11type_casterin2at|thp{variable|"
       "dtype}|aoti_torch_|torch_"},
      {"dependency",
       "torch|torchvision|torchaudio|pkg_resources|numpy|pydantic|transformers|huggingface_hub|triton|scipy|setuptools|"
       "jax|accelerate|diffusers|packaging|collections"},
      {"native_name",
       "_cuda~|_cuda_|._c~|~_c~|_c~|_ext~|_kernels~|_lib~|_op~|_ops~|_cpp~|_backend~|_extension~|_cext~|fused_|"
       "multiscaledeformableattention"},

      // What kind of run it was.
      {"windows",
       "cl.exe|winerror|link : fatal|.win-amd64|/lib/site-packages|c:/users/|microsoft "
       "visual|~c1083|lnk1181|~nmake~|c:/program files"},
      {"rocm", "hipcc|__hip_platform_|use_rocm=1|/opt/rocm|+rocm|--offload-arch=gfx|replaced kernel launches"},
      {"cpu_torch", "py3{$digit|1$digit}_cpu|{$digit}+cpu|torch.version.cuda {=|:|is} none"},
      {"packaging", "setup.py|build_meta|pyproject.toml|pip-build-env|build backend|requirements to build|egg_info"},
      {"compiling",
       "failed: |ninja: build stopped|building wheel|running build_ext|building extension module|building {cuda|cxx} "
       "object|/nvcc -|compiling objects"},
      {"no_gpu", "no cuda runtime is found|cannot find valid gpu|automatic gpu detection failed"},
      {"no_device", "no cuda gpus are available|no cuda-capable device|cuda_error_no_device|cudaerrornodevice"},
      {"old_target", "{compute|sm}_{35|37|50|52|60|61|70|75}~"},
      {"cuda_version", "cuda-|cuda/{|v}|release|cuda version{|:| (}|identification is nvidia"},
      {"cuda_before_bfloat", "{$cuda_version}{9|10}.{0|1|2}"},
      {"cuda_before_fp", "$cuda_before_bfloat|{$cuda_version}11.{0|1|2|3|4|5|6|7}"},
      {"cuda_before_narrow_fp", "$cuda_before_fp|{$cuda_version}{11.8|12.{0|1|2|3|4|5|6}}"},
      {"cuda_thirteen", "{$cuda_version}{12.9|13.}|/cu13/"},
  };
}

std::vector<Value> values() {
  using enum Value::Shape;
  constexpr auto kLog = Value::Scope::kLog;
  return {
      {"arch", "gpu architecture|cuda arch|list entry|architecture name|: value", kNextWord},
      {"built_for", "install torch version=|install cuda version=", kNextVersion},
      {"compiler", "cannot execute|trying to exec|unable to execute|error: command|directory:|[which,", kNextWord},
      {"cuda_header", "$included{$cuda_header}", kWord},
      {"cutlass_header", "$included{cutlass/|cute/}", kWord},
      {"driver", "found version", kNextVersion, kLog},
      {"driver_library", "libcuda.so|libnvidia-ml.so|nvcuda.dll", kWord},
      {"extensions_root", "/torch_extensions", kWord, kLog},
      {"feature", "feature|~instruction|identifier|modifier", kNextWord},
      {"flag", "unknown option|invalid numeric argument", kNextWord},
      {"gpu_arch", "with cuda capability", kNextWord, kLog},
      {"half", "$half", kWord},
      {"host", "current installed version of", kNextWord},
      {"host_limit", "later than|must be less than", kNextVersion},
      {"imported", "while importing", kNextWord},
      {"intrinsic", "_mm{|256|512}_", kWord},
      {"library", ".so~|.dll~|.dylib~", kWord},
      {"libstdcxx", "/include/c++/", kNextVersion},
      {"maths", "cospi|sinpi|rsqrt", kWord},
      {"missing_name", "has no member{| named}|no member named|~identifier", kNextWord},
      {"module", "no module named|~from~|: module", kNextWord},
      {"msvc_code", "~c239{7|8}~", kWord},
      {"needed_arch", "requires .target", kNextWord},
      {"nvcc", "/nvcc", kWord},
      {"old_type", "deprecatedtypeproperties", kWord},
      {"older_library", ", version|in file", kNextWord},
      {"path", "denied:|file system:|output to|on device:|exceeded:|could not create|output file", kNextWord},
      {"ptx", "unsupported .version", kNextVersion},
      {"ptxas", "current version is", kNextVersion},
      {"python", "include/python", kNextVersion, kLog},
      {"python_file", "python3{|$digit|1$digit}.lib|-lpython3|pyconfig.h", kWord},
      {"python_name", "cannot import name|has no attribute", kNextWord},
      {"runtime", "libstdc++.so", kWord},
      {"source_file", "~error:|file:|directory:|make target|$error_abroad", kNextWord},
      {"standard", "c++{14|17|20|23|1z|2a}", kWord},
      {"symbol", "undefined symbol:", kNextWord},
      {"symbol_version", "version {glibc|glibcxx|cxxabi}_", kWord},
      {"target", "{architecture|value} {compute_|sm_}$digit|for {|gpus with }compute capability $digit", kWord},
      {"toolkit_cuda", "{detected|installed} cuda version|same cuda versions.,", kNextVersion},
      {"torch_cuda",
       "torch was compiled with|~pytorch (|same cuda versions., 1{1|2|3}.{$digit},|pytorch binaries were compiled with "
       "cuda",
       kNextVersion, kLog},
      {"torch_cuda_file", "cuda_cmake_macros.h|c10_cuda|torch_cuda", kWord},
      {"torch_name", "deprecatedtypeproperties|$included{thc/|th/|aten/|c10/|torch/}|~at_check|~thcstate", kWord},
      {"triton", "triton version", kNextVersion},
      {"visual_studio", "microsoft visual studio/", kNextVersion, kLog},
      {"wheel", ".whl", kWord},
  };
}

}  // namespace opsmith::explain
