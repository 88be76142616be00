// op.json: what an op is made of. docs/manifest.md describes the format.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

inline constexpr const char* kManifestName = "op.json";

enum class Backend { kCpu, kCuda };

constexpr const char* name_of(Backend backend) { return backend == Backend::kCpu ? "cpu" : "cuda"; }

constexpr std::optional<Backend> parse_backend(std::string_view name) {
  if (name == "cpu") return Backend::kCpu;
  if (name == "cuda") return Backend::kCuda;
  return std::nullopt;
}

// One back end, with the manifest's top-level settings merged in. Paths are as written: from the op's folder.
struct Recipe {
  std::vector<std::string> sources;
  std::vector<std::string> simd_sources;
  std::vector<std::string> include_dirs;
  std::vector<std::string> defines;
  std::vector<std::string> flags;
  std::vector<std::string> libraries;  // by the linker's name: "curand"
  int min_capability = 0;
  std::vector<std::string> library_files{};  // the items of "libraries" that are files
};

struct Manifest {
  std::string name;
  std::filesystem::path folder;  // absolute
  std::map<Backend, Recipe> backends;
  std::string version{};              // of its wheel; empty if it gives none
  std::filesystem::path installed{};  // where its own wheel put it, if it was found there: see installed.hpp
};

// True for 1 to 64 letters, digits and underscores.
bool is_op_name(std::string_view name);

// Throws Error, naming the file and the key, for any mistake.
Manifest read_manifest(const std::filesystem::path& folder);

}  // namespace opsmith
