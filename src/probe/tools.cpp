#include "probe/tools.hpp"

#include <future>

#include "probe/compilers.hpp"
#include "probe/toolkits.hpp"

namespace opsmith {

Tools probe_tools(Search search, const std::vector<std::filesystem::path>& site_folders,
                  std::chrono::milliseconds patience, const Platform& platform) {
  if (search != Search::kCompilersAndToolkits) return {.compilers = probe_compilers(search, patience, platform)};
  auto toolkits = std::async([&] { return probe_toolkits(site_folders, patience, {}, platform); });
  return {probe_compilers(search, patience, platform), toolkits.get()};
}

}  // namespace opsmith
