#include "probe/tools.hpp"

#include <future>

#include "probe/compilers.hpp"
#include "probe/toolkits.hpp"

namespace opsmith {

Tools probe_tools(Search search, const std::vector<std::filesystem::path>& site_folders,
                  std::chrono::milliseconds patience) {
  if (search != Search::kCompilersAndToolkits) return {.compilers = probe_compilers(search, patience)};
  auto toolkits = std::async([&] { return probe_toolkits(site_folders, patience); });
  return {probe_compilers(search, patience), toolkits.get()};
}

}  // namespace opsmith
