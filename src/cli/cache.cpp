#include "build/cache.hpp"

#include "base/text.hpp"
#include "build/folders.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "exec/store.hpp"

namespace opsmith::cli {
namespace {

constexpr std::string_view kCacheDetails =
    R"(  list   show the built libraries: those that came with the package, then those in your cache; and what exec keeps
  clean  empty your cache, which is OPSMITH_CACHE or else ~/.cache/opsmith (on Windows, %LOCALAPPDATA%\opsmith))";

std::string size_name(uintmax_t bytes) { return std::to_string((bytes + 1023) / 1024) + " KiB"; }

std::string libraries_name(size_t count) { return std::to_string(count) + (count == 1 ? " library" : " libraries"); }

void list(const std::string& title, const std::filesystem::path& cache) {
  std::vector<std::vector<std::string>> rows;
  for (const Entry& entry : list_entries(cache)) {
    const bool cuda = entry.backend == Backend::kCuda;
    rows.push_back({"", entry.op, name_of(entry.backend), cuda ? join(names_of(entry.architectures), ",") : "-",
                    size_name(entry.size),
                    (cuda ? "CUDA " + cuda_version_name(entry.toolkit_version) + ", " : "") + entry.compiler});
    if (!is_intact(entry)) rows.back().emplace_back("(damaged; it is rebuilt when needed)");
  }
  print_result(title + " " + to_utf8(cache) + ": " + libraries_name(rows.size()));
  print_table(rows);
}

std::string stored_name(const Stored& stored) {
  return std::to_string(stored.views.size()) +
         (stored.views.size() == 1 ? " toolkit folder and " : " toolkit folders and ") +
         std::to_string(stored.logs.size()) + (stored.logs.size() == 1 ? " log" : " logs");
}

void list_of_exec(const std::filesystem::path& cache) {
  const Stored stored = list_stored(cache);
  if (stored.empty()) return;
  print_result("kept by exec: " + stored_name(stored));
  for (const std::filesystem::path& view : stored.views) print_result("  " + to_utf8(view));
  if (!stored.logs.empty()) print_result("  " + to_utf8(stored.logs.back()) + " (the latest log)");
}

void clean(const std::filesystem::path& cache) {
  const Cleaned cleaned = clean_cache(cache);
  print_result("removed " + libraries_name(cleaned.libraries) + " (" + size_name(cleaned.bytes) + ") from " +
               to_utf8(cache));
  if (const Stored stored = clean_stored(cache); !stored.empty()) print_result("removed " + stored_name(stored));
  if (cleaned.busy_slots > 0) print_result("left " + std::to_string(cleaned.busy_slots) + " being built now");
  if (cleaned.in_use > 0) {
    print_result("left " + libraries_name(cleaned.in_use) +
                 " in use; close the programs that run ops, and clean again");
  }
}

ExitStatus run_cache_command(const Arguments& arguments) {
  const std::string action = join(arguments.operands(), " ");
  if (action != "list" && action != "clean") throw UsageError("cache takes one word, list or clean");
  const Folders folders = find_folders();
  if (action == "clean") {
    clean(folders.cache);
  } else {
    list("package", folders.prebuilt);
    list("cache", folders.cache);
    list_of_exec(folders.cache);
  }
  return ExitStatus::kDone;
}

}  // namespace

Subcommand cache_command() {
  return {.name = "cache",
          .synopsis = "list|clean",
          .summary = "show or remove built ops",
          .details = kCacheDetails,
          .options = {},
          .run = run_cache_command};
}

}  // namespace opsmith::cli
