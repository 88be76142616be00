// The builder's front door: from an op's name to a library that runs on this machine.
//
//   const Folders folders = find_folders();
//   const Manifest op = find_op(folders, "transformer_inference");
//   const Library library(provide(folders, op, {.backend = Backend::kCuda, .device = 0}).library);
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "build/folders.hpp"
#include "build/manifest.hpp"
#include "build/observer.hpp"
#include "probe/platform.hpp"
#include "resolve/architecture_list.hpp"

namespace opsmith {

// Sorted by name.
std::vector<std::string> bundled_ops(const Folders& folders);

// A bundled op, else the op in that folder (UTF-8), else the bundled op that DeepSpeed knows by that name, else
// the op that a wheel has installed under it. Throws Error, listing the ops that there are, if it is none of them.
Manifest find_op(const Folders& folders, const std::string& name_or_folder);

// For the command line: each op once, however many of the names mean it. If a name can only be an installed op's, it
// asks `python`, as probe_python takes it, where to look.
std::vector<Manifest> find_ops(Folders folders, const std::vector<std::string>& names_or_folders,
                               const std::string& python = "");

struct Request {
  Backend backend = Backend::kCpu;
  // For CUDA, the first of these that is given says what the library must hold: `architectures`, code for `device`,
  // code for every GPU here, TORCH_CUDA_ARCH_LIST.
  std::optional<int> device{};
  ArchitectureList architectures{};
  Platform platform = host_platform();  // where the library is to run
};

struct Provided {
  std::filesystem::path library;
  std::vector<Architecture> architectures;
  bool built = false;  // by this call, rather than found in a cache
};

// Finds the library in the op's wheel, the package or the user's cache, or builds it. Safe to call from many threads
// and processes. Throws Error, with the compiler's own words if it was the compiler that failed.
Provided provide(const Folders& folders, const Manifest& op, const Request& request, const Observer& observer = {});

}  // namespace opsmith
