// A build as data. Making a plan starts, reads and writes nothing.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "build/folders.hpp"
#include "build/linking.hpp"
#include "build/manifest.hpp"
#include "os/process.hpp"
#include "probe/platform.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

inline void append(std::vector<std::string>& words, const std::vector<std::string>& more) {
  words.insert(words.end(), more.begin(), more.end());
}

// One compilation of one source, apart from the tools and paths of this machine.
struct Unit {
  std::string source;  // from the op's folder
  std::string isa;     // empty unless it is one of the simd_sources
  std::vector<std::string> flags;
  std::vector<std::string> defines;
};

// All that decides what a library does. The content key is made from it, so it is the same for every compiler: flags
// are spelt as for gcc, and the plan translates them.
struct Blueprint {
  Backend backend = Backend::kCpu;
  Platform platform;
  std::filesystem::path folder;
  std::vector<std::filesystem::path> include_path;
  std::vector<Unit> units;  // in link order
  std::vector<std::string> link_flags;
  std::vector<std::string> libraries{};  // by the linker's name
  std::vector<std::filesystem::path> library_files{};
  bool records_inputs = false;  // all but the bundled ops, which need nothing from the machine but its toolchain
  bool has_own_flags = false;
  int feature_cap = 0;  // the newest capability whose features the CUDA code may use; 0 for any
};

// Throws Error if the op has no such back end.
Blueprint make_blueprint(const Folders& folders, const Manifest& op, Backend backend, const Platform& platform);

// The same library as an older generation compiles it, but in machine code for the GPUs at hand. 0 changes nothing.
Blueprint with_feature_cap(Blueprint blueprint, int capability);

// The -I and -D options for a unit.
std::vector<std::string> preprocessor_arguments(const Blueprint& blueprint, const Unit& unit);

// The command for a unit of the CPU back end, short of its output.
Command host_compile(const Blueprint& blueprint, const Unit& unit, const Toolchain& toolchain);

struct Step {
  std::string label;
  Command command;
};

struct GeneratedFile {
  std::filesystem::path path;
  std::string content;
};

struct Plan {
  std::filesystem::path scratch;
  std::vector<GeneratedFile> files{};  // written first
  std::vector<Step> compiles{};        // run in any order
  Step link{};
  std::filesystem::path library;
  Dependencies dependencies{};
  std::map<std::string, std::string> variables{};      // set for every step
  std::vector<std::filesystem::path> include_first{};  // put at the front of the variable INCLUDE
  bool tools_chatter = false;                          // they name their files even when all is well
  std::filesystem::path folder{};                      // where the steps run; empty if no argument is a relative path
  bool link_is_traced = false;                         // the linker prints each file that it reads
};

// What the tools say that they read, as they spell it. Empty unless the blueprint records its inputs.
struct FilesRead {
  std::set<std::string> headers;
  std::set<std::string> libraries;
};

// For CUDA, `scratch` must be a plain path: it is the only one that nvcc is given. Throws Error for a flag that the
// compiler has no counterpart of.
Plan make_plan(const Blueprint& blueprint, const Toolchain& toolchain, const std::filesystem::path& scratch);

// What the plans of all compilers share. The stem is the path of the next unit's files, short of their extension.
std::string unit_stem(const Plan& plan);
std::string label_of(const Unit& unit);
std::vector<std::string> gencode_arguments(const Toolchain& toolchain, int feature_cap);

}  // namespace opsmith
