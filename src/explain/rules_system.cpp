// Memory, disks, paths and permissions.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Rule> system_rules() {
  using enum Weight;
  return {
      {"compiler-out-of-memory",
       {{kOverriding, "$killed & signal terminated program|cc1plus|~cicc~|~ptxas~"},
        {kOverriding,
         "$killed & (program cc1|unable to execute command|terminated with signal|internal compiler error"},
        {kOverriding,
         "died due to signal 9|terminated with signal 9|cc1plus: out of memory|virtual memory exhausted|llvm error: "
         "out of memory"},
        {kOverriding,
         "~c1060~|~c1076~|~c1002~|~c3859~|lnk1102|catastrophic error: out of memory|ptxas fatal: memory allocation "
         "failure|: memory exhausted"},
        {kOverriding, "out of memory: killed process & cc1plus|cicc|ptxas|nvcc|cudafe"},
        {kSure, "$killed & @$compiling & !@time to load|epoch & !sigkill_handler|subprocess"},
        {kSure, "$killed & ^failed:"},
        {kSure, "failed: [code=137]|] error 137|failed with exit {code|status} {137|-9}~|(exit 137)"},
        {kLikely,
         "exit {code|status}{|:} 137|cannot allocate memory|std::bad_alloc|resourceexhausted & @$compiling & !@time to "
         "load"}},
       "A compiler ran out of memory, or was killed for using too much.",
       "Run fewer at once (`export MAX_JOBS=2 NVCC_THREADS=1`), build for fewer architectures, or add memory. `opsmith "
       "exec -- COMMAND` sets the jobs by the free memory."},
      {"disk-full",
       {{kOverriding,
         "no space left on device|disk quota exceeded|not enough space on the disk|errno {28|122}]|winerror 112]|os "
         "error {28|112|122})|lnk1180"},
        {kOverriding,
         "kein speicherplatz mehr|aucun espace disponible|no queda espacio|spazio esaurito|não há espaço|не осталось "
         "свободного места"},
        {kOverriding, "设备上没有空间|磁盘空间不足|デバイスに空き領域がありません|장치에 남은 공간이 없음"}},
       "The temporary or the build folder ran out of space or quota[, at {path}].",
       "Free some space, or move TMPDIR and TORCH_EXTENSIONS_DIR to a larger disk."},
      {"build-dir-not-writable",
       {{kSure, "errno {13|30}]|winerror 5]|os error {13|30})|read-only file system & !/nvcc|: ninja|{$compiler}~"},
        {kSure,
         "$denied & {could not|cannot|can't|unable to} {create|open|write|make}|opening {dependency|output|build "
         "log|deps log}|mkdir|ninja: error"},
        {kLikely, "could not open output file|could not create build|cannot update time stamp of directory"},
        {kLikely, "unable to (re)create the private pkgredirects"}},
       "This user may not write to the build or the cache folder[: {path}].",
       "Point TORCH_EXTENSIONS_DIR (or HOME, or the package's build folder) at a place that you can write to."},
      {"stale-build-lock",
       {{kSure, "keyboardinterrupt|sigterm|signalexception|timeout & ^file_baton.py|baton.wait()"},
        {kSure, "file_baton.py & ~wait~ & !^keyboardinterrupt"},
        {kLikely, "keyboardinterrupt & ^filelock & @_jit_compile"},
        {kLikely, "/lock~ & torch_extensions & waiting|fileexistserror|timed out|could not be acquired"}},
       "The run waits for a lock file, which a killed build has left behind.",
       "Check that nothing is building, then delete the file named lock in the extension's folder[ under "
       "{extensions_root}]."},
      {"path-has-spaces",
       {{kSure, "a single input file is required for a non-link phase"},
        {kSure,
         ":/program is not recognized|:/program:$no_such_file|:/program{|.obj} & lnk1181|lnk1104|is not "
         "recognized|$no_such_file & !program files|programdata|programs"},
        {kSure, "input file files{/|.obj}|source file: files/|:files/nvidia|:files/microsoft"},
        {kLikely,
         "linker input file not found|{gcc|g++|c++|clang|clang++}: error: & $no_such_file & "
         "!.{c|cc|cpp|cxx|cu|o|so|a}~|$output_file"},
        {kLikely, "cannot specify -o with -c|cannot specify -o when generating multiple|don't know what to do with"},
        {kLikely, "ld: cannot find & $no_such_file & !cannot find {-l|/|crt}|.{o|a|so}~"}},
       "A path with a space in it was not quoted, and so was split into two arguments.",
       "Move the project, the environment or the toolkit to a path without spaces, or quote the path in the build "
       "script."},
      {"path-too-long",
       {{kOverriding,
         "filename longer than 260|filename too long|file name too long|filename or extension is too long|winerror "
         "206]|windows long path support"},
        {kOverriding,
         "exceeds the os max path|fully qualified file name must be less than 260|path too long|pathtoolongexception"},
        {kLikely, "cannot open compiler generated file & c1083"}},
       "A path is over Windows' limit of 260 characters.",
       "Build in a short folder with a short TMP (such as C:\\t), and turn on long paths in Windows (LongPathsEnabled) "
       "and in git (`git config --global core.longpaths true`)."},
      {"symlink-privilege",
       {{kSure, "winerror 1314|os error 1314|required privilege is not held|symbolic link privilege not held"},
        {kSure,
         "{create|creating} {symlink|symbolic link}|createsymboliclink & $denied|privilege|developer mode & "
         "@$windows"}},
       "The setup makes a symbolic link, which this Windows account may not do (error 1314).",
       "Turn on Developer Mode in Windows' settings, or build from an elevated prompt."},
  };
}

}  // namespace opsmith::explain
