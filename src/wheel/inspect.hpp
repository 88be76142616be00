// Tries a wheel out, as its user would.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "resolve/architecture.hpp"
#include "wheel/overlay.hpp"

namespace opsmith {

struct Inspection {
  struct Part {
    std::string name{};      // of a module, or a library's path in the wheel
    bool was_tried = false;  // not if Python had crashed by then
    std::string failure{};
    std::vector<Architecture> gpu_code{};
    std::vector<std::string> run_path{};  // its absolute folders
  };

  std::vector<Part> modules{};
  std::vector<Part> libraries{};
  std::vector<std::string> notes{};
  std::vector<std::string> borrowed{};  // the toolkit's libraries that it needed, and the loader did not find
  std::string output{};                 // all that the imports printed
};

// Installs it, with what it requires, in an overlay that is still empty. Imports it, and loads each of its libraries,
// since packages often hide that one of them failed to load. `toolkit_libraries` is the folder to borrow
// from, or empty. Throws Error if it does not install.
Inspection inspect_wheel(const std::filesystem::path& wheel, const Overlay& overlay, bool import_torch_first,
                         const std::filesystem::path& toolkit_libraries);

// By its name.
bool is_library(const std::filesystem::path& file);

// What all the libraries hold together.
std::vector<Architecture> gpu_code_of(const Inspection& inspection);

}  // namespace opsmith
