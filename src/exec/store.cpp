#include "exec/store.hpp"

#include <chrono>

#include "base/error.hpp"
#include "os/files.hpp"
#include "os/process_id.hpp"
#include "probe/paths.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr const char* kLayout = "exec-v1";

}  // namespace

fs::path views_folder(const fs::path& cache) { return cache.empty() ? cache : cache / kLayout / "toolkits"; }

fs::path new_log(const fs::path& cache) {
  if (cache.empty()) throw Error("there is no home folder");
  const fs::path folder = cache / kLayout / "logs";
  make_folders(folder);
  const std::vector<fs::path> logs = list_folder(folder);
  std::error_code ignored;
  for (size_t old = 0; old + kKeptLogs <= logs.size(); ++old) fs::remove(logs[old], ignored);
  const auto now =
      std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::system_clock::now().time_since_epoch());
  return folder / (std::to_string(now.count()) + "-" + std::to_string(process_id()) + ".log");
}

Stored list_stored(const fs::path& cache) {
  if (cache.empty()) return {};
  Stored stored{list_folder(views_folder(cache)), list_folder(cache / kLayout / "logs")};
  std::erase_if(stored.views, [](const fs::path& path) { return file_name(path).starts_with(ScratchFolder::kPrefix); });
  return stored;
}

Stored clean_stored(const fs::path& cache) {
  Stored stored = list_stored(cache);
  if (!cache.empty()) fs::remove_all(cache / kLayout);
  return stored;
}

}  // namespace opsmith
