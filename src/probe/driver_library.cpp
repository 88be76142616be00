#include "probe/driver_library.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "probe/windows_names.hpp"

namespace opsmith {
namespace {

constexpr const char* kNoDriver = "no NVIDIA driver is installed";

Library load(const std::string& name) {
  if (name.ends_with(".dll")) return Library(windows_driver_file(name));
  try {
    return Library(name);
  } catch (const Error& error) {
    // When what is missing is a library that this one needs, the loader names that one.
    const std::string reason = error.what();
    if (reason.find(name + ": ") == std::string::npos || reason.find("No such file") == std::string::npos) throw;
    if (kernel_module_version().empty()) throw Error(kNoDriver);
    throw Error("the NVIDIA driver's kernel module is loaded, but there is no " + name +
                ", as in a container that was given no GPUs");
  }
}

}  // namespace

std::string kernel_module_version(const std::filesystem::path& root) {
  // The second reads "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27 ...".
  for (const char* file : {"sys/module/nvidia/version", "proc/driver/nvidia/version"}) {
    for (const std::string& word : split(first_line_of(read_if_there(root / file)), " ")) {
      if (word.find('.') != std::string::npos && word.find_first_not_of("0123456789.") == std::string::npos)
        return word;
    }
  }
  return {};
}

std::filesystem::path windows_driver_file(const std::string& name) {
  const auto variables = inherited_variables({"windows", ""});
  const auto under = [&](const char* variable) { return path_from_utf8(value_of(variables, variable)); };
  for (const auto& folder :
       {under("SYSTEMROOT") / "System32", under("PROGRAMW6432") / "NVIDIA Corporation" / "NVSMI"}) {
    if (folder.is_absolute() && is_file(folder / name)) return folder / name;
  }
  throw Error(kNoDriver);
}

DriverLibrary::DriverLibrary(const std::string& name) : library_(load(name)) { library_.keep_loaded(); }

}  // namespace opsmith
