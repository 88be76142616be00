// What `opsmith exec` keeps in the cache:
//
//   <cache>/exec-v1/toolkits/cuda-<release>-<kind>-<key>/
//   <cache>/exec-v1/logs/<milliseconds>-<process>.log
#pragma once

#include <filesystem>
#include <vector>

namespace opsmith {

inline constexpr size_t kKeptLogs = 20;

// Empty if `cache` is.
std::filesystem::path views_folder(const std::filesystem::path& cache);

// A name for a new log, after making room for it. Throws Error if there is no place for one.
std::filesystem::path new_log(const std::filesystem::path& cache);

struct Stored {
  std::vector<std::filesystem::path> views{};
  std::vector<std::filesystem::path> logs{};  // the oldest first

  bool empty() const { return views.empty() && logs.empty(); }
};

Stored list_stored(const std::filesystem::path& cache);

// Gives what there was. The toolkits that the views link to are not touched.
Stored clean_stored(const std::filesystem::path& cache);

}  // namespace opsmith
