// The course of a run, and the answers that are not causes.
#include "explain/rules.hpp"

namespace opsmith::explain {

std::vector<Rule> outcome_rules() {
  using enum Weight;
  return {
      {"cause-not-in-log",
       {{kStepFailed, "~failed: & .{o|obj|so|pyd|a|lib}~|[code= & !error:|load failed"},
        {kBuildStopped, "$build_stopped & !linker command failed"},
        {kAftermath,
         "ds_opt_{adam|adagrad|lion}|returned non-zero exit status|exits with return code|childfailederror|exited with "
         "{code|exit code} {1|2}"},
        {kAftermath,
         "subprocess-exited-with-error|metadata-generation-failed|failed-wheel-build|legacy-install-failure|did not "
         "run successfully"},
        {kAftermath,
         "failed building {wheel|editable}|failed to build|could not build wheels|command errored out|did not complete "
         "successfully"},
        {kAftermath,
         "build backend returned an error|process completed with exit code|failed (exitcode|cmake "
         "{build|configuration} failed"},
        {kAftermath, "$unloadable|dll load failed|no module named & torch_extensions|.so:|.pyd & !{:|(}lib"},
        {kAftermath, "$unloadable|dll load failed|no module named & ^_import_module_from_library"},
        {kAftermath, "ld returned|linker command failed & !@$linker|undefined reference|successfully installed"}},
       "Something failed, but the log holds only the aftermath: the compiler's own message is not in it.",
       "Run it again in one process, verbosely (`pip install -v`, or verbose=True), after clearing the extension's "
       "build folder[ under {extensions_root}]. Keep all output from the first FAILED: line: `COMMAND > build.log "
       "2>&1`."},
      {"unknown",
       {{kCompileError,
         "$compiler_error|fatal error|undefined reference to|nvcc fatal|ptxas fatal|ptx, line|cmake error|error lnk & "
         "!ptxas info"},
        {kCompileError,
         "$linker & $no_such_file|not found|cannot|can not|relocation|file format|missing from command line|kann "
         "nicht|ne peut|no se puede|找不到"},
        {kCompileError, "multiple definition of|undefined symbols for architecture"},
        {kCompileError, "{gcc|g++|c++|clang|clang++|cc1plus|ld|lld|ninja}: error|nvcc error|nvlink error"},
        {kError,
         "error:|exception:|~fatal:|segmentation fault|core dumped|keyboardinterrupt|assertionerror~|command not "
         "found|error in fail|~killed~"}},
       "No rule fits this failure. This is its first real error.",
       "Start from that line, and search the package's issues for it. `opsmith report` shows whether this machine's "
       "toolchain works."},
      {"none",
       {{kHarmless,
         "{aio|cufile}.lib|-l{aio|cufile}~|library {aio|cufile} not "
         "found|libcufile.so|~test.{c|o|obj}~|conftest.c|cmaketmp|cmakescratch"},
        {kHarmless, "undefined reference to & @libcufile.so & ^libcufile.so|compiler_compat/ld"},
        {kHarmless,
         "collect2|ld returned|linker command failed|compilation terminated|not a git repository|no names "
         "found|dependency resolver does not"},
        {kHarmless,
         "unable to register cu|~df: |error checking compiler version|categoryinfo|fullyqualifiederrorid|~0 "
         "error|~error: {none|0}~|error_file:"},
        {kHarmless, "{absolute|relative|squared|~train|training|validation|~test|~mean|~max} error: $digit"},
        {kHarmless, "no module named triton|error caught was & ^matching triton is not available"},
        {kHarmless, "linkerror|compileerror & ^-l{aio|cufile}~|{aio|cufile}.lib|test.c"},
        {kProgress,
         "building extension module|running build_ext|time to load|during handling of the above exception|-- "
         "configuring done"},
        {kProgress,
         "traceback (most recent call last) & !^direct cause of|$compiler_error|$linker|compilation "
         "terminated|error{|s} {generated|detected}"},
        {kStepDone, "time to load|model loaded in|build succeeded|successfully built"},
        {kSuccess,
         "successfully installed|exits successfully|build completed successfully|finished processing "
         "dependencies|100%] built target"},
        {kSuccess, "training {complete|finished}|train_runtime|application startup complete|running on local url"}},
       "Nothing failed. Any warnings and failed optional probes in the log are harmless.",
       "Nothing. If the run did fail, its error is not in this log: save standard error too, with `COMMAND > build.log "
       "2>&1`."},
      {"inconclusive",
       {},
       "The log shows neither a known failure nor a run that ended well. It may be empty or cut short.",
       "If the run failed, read its last lines, and save all of its output, standard error too: `COMMAND > build.log "
       "2>&1`."},
  };
}

}  // namespace opsmith::explain
