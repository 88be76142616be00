// A build as data. Making a plan starts, reads and writes nothing.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "build/folders.hpp"
#include "build/linking.hpp"
#include "build/manifest.hpp"
#include "os/process.hpp"
#include "probe/platform.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

// One compilation of one source, apart from the tools and paths of this machine.
struct Unit {
  std::string source;  // from the op's folder
  std::string isa;     // empty unless it is one of the simd_sources
  std::vector<std::string> flags;
  std::vector<std::string> defines;
};

// All that decides what a library does. The content key is made from it.
struct Blueprint {
  Backend backend = Backend::kCpu;
  Platform platform;
  std::filesystem::path folder;
  std::vector<std::filesystem::path> include_path;
  std::vector<Unit> units;  // in link order
  std::vector<std::string> link_flags;
  std::vector<std::string> libraries{};  // by the linker's name
  std::vector<std::filesystem::path> library_files{};
};

// Throws Error if the op has no such back end.
Blueprint make_blueprint(const Folders& folders, const Manifest& op, Backend backend, const Platform& platform);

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
  std::vector<GeneratedFile> files;  // written first
  std::vector<Step> compiles;        // run in any order
  Step link;
  std::filesystem::path library;
  Dependencies dependencies{};
};

// For CUDA, `scratch` must be a plain path: it is the only one that nvcc is given.
Plan make_plan(const Blueprint& blueprint, const Toolchain& toolchain, const std::filesystem::path& scratch);

// True if neither a shell nor nvcc's option parser finds anything special in it.
bool is_plain_path(const std::filesystem::path& path);

}  // namespace opsmith
