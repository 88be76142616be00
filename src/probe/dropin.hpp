// The file that starts the DeepSpeed drop-in in every process of a Python environment, and DeepSpeed itself.
#pragma once

#include "probe/machine.hpp"

namespace opsmith {

inline constexpr const char* kDropinFileName = "opsmith_deepspeed.pth";

// One line. It leaves "on", or the reason why not, in sys._opsmith_dropin, where probe_python reads it.
// If opsmith is installed in `folder`, where the file will lie, the file removes itself once opsmith is uninstalled.
std::string dropin_file_content(const std::filesystem::path& folder);

struct DropinPlaces {
  std::filesystem::path target{};                // where the file belongs
  std::vector<std::filesystem::path> its_own{};  // everywhere that it may have been put for this interpreter
  std::string import_problem{};                  // why the interpreter cannot import the drop-in
};

// Asks the interpreter. Throws Error if it does not answer.
DropinPlaces probe_dropin_places(const std::filesystem::path& python);

// From the first metadata of that name on disk, so never the stand-in's. Empty if there is none.
std::string deepspeed_version(const std::vector<std::filesystem::path>& site_folders);

}  // namespace opsmith
