#include "build/shortfall.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "build/cache.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "probe/paths.hpp"

namespace opsmith {

std::string describe_shortfall(const std::vector<Architecture>& code, int toolkit_version, const GpuTarget& target) {
  const std::string held = "holds " + join(names_of(code), " ") + " from CUDA " + cuda_version_name(toolkit_version);
  GpuTarget upgraded = target;
  // Machine code needs a driver of its toolkit's major version, and PTX one as new as the toolkit.
  for (const int driver : {1000 * cuda_major(toolkit_version), toolkit_version}) {
    upgraded.driver_version = driver;
    if (fit_of(code, toolkit_version, upgraded) == Fit::kNone) continue;
    return held + ", but the driver runs CUDA " + cuda_version_name(target.driver_version) + "; a driver for CUDA " +
           cuda_version_name(driver) + " or newer would run it";
  }
  return held + ", which does not cover " + describe(target);
}

std::string with_packaged_code(const std::string& failure, const Folders& folders, const std::string& op,
                               const GpuTarget& target) {
  std::string lines;
  for (const Entry& entry : list_entries(folders.prebuilt)) {
    if (entry.op != op || entry.backend != Backend::kCuda) continue;
    if (fit_of(entry.architectures, entry.toolkit_version, target) != Fit::kNone) continue;
    lines += "\n  the package " + describe_shortfall(entry.architectures, entry.toolkit_version, target);
  }
  return std::string(failure).insert(std::min(failure.find('\n'), failure.size()), lines);
}

// cmake/prebuild_ops.cmake leaves the log.
std::string failure_at_install(const Folders& folders, const Manifest& op, Backend backend) {
  const std::filesystem::path log = folders.prebuilt / "failed" / (op.name + "-" + name_of(backend) + ".log");
  if (!is_file(log) || !same_file(op.folder.parent_path(), folders.ops)) return {};
  return "installing opsmith failed to build " + op.name + " (" + name_of(backend) +
         "): " + first_line_of(read_file(log)) + "\n  the whole error is in " + to_utf8(log);
}

}  // namespace opsmith
