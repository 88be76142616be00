// A toolkit in the layout of NVIDIA's installer, which is the one that build scripts assume. For conda's and PyPI's it
// is a folder of links in the cache.
#pragma once

#include <filesystem>
#include <vector>

#include "probe/platform.hpp"
#include "probe/tools.hpp"

namespace opsmith {

struct ToolkitHome {
  std::filesystem::path root{};
  std::filesystem::path nvcc{};
  std::filesystem::path link_folder{};  // for LIBRARY_PATH, or LIB on Windows; empty if none is needed
  bool is_view = false;
  std::filesystem::path run_folder{};  // of libraries that the loader would not find by itself; not in the cache
};

// The toolkit's own folder if it will do. Otherwise a view in `views`, in which the CUDA wheels in `site_folders` fill
// the gaps. A view is named after all that it links to, so it is never stale, and appears whole or not at all.
ToolkitHome provide_home(const Toolkit& toolkit, const std::vector<std::filesystem::path>& site_folders,
                         const Platform& platform, const std::filesystem::path& views);

}  // namespace opsmith
