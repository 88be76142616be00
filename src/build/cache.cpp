#include "build/cache.hpp"

#include <thread>
#include <utility>

#include "build/sha256.hpp"
#include "os/error.hpp"
#include "os/files.hpp"
#include "os/text.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr const char* kLayout = "ops-v1";
constexpr const char* kLockName = "lock";
constexpr size_t kVariantDigits = 12;

fs::path folder_of(const fs::path& cache, const Slot& slot) {
  return cache / kLayout / (slot.op + "-" + name_of(slot.backend) + "-" + slot.key);
}

std::vector<fs::path> slots_in(const fs::path& cache) {
  return cache.empty() ? std::vector<fs::path>() : list_folder(cache / kLayout);
}

std::vector<Entry> entries_in(const fs::path& slot_folder) {
  std::vector<Entry> entries;
  for (const fs::path& variant : list_folder(slot_folder)) {
    if (auto entry = read_entry(variant)) entries.push_back(std::move(*entry));
  }
  return entries;
}

FileLock open_lock(const fs::path& cache, const fs::path& slot_folder) {
  const std::string fix = "\n  fix: set OPSMITH_CACHE to a folder that you can write to";
  if (cache.empty()) throw Error("there is no home folder to keep built ops in" + fix);
  std::error_code error;
  fs::create_directories(slot_folder, error);
  if (error) throw Error("cannot write to the cache " + to_utf8(cache) + ": " + error.message() + fix);
  try {
    return FileLock(slot_folder / kLockName);
  } catch (const Error& failure) {
    throw Error(failure.what() + fix);
  }
}

}  // namespace

std::optional<Entry> find_entry(const std::vector<fs::path>& caches, const Slot& slot, const GpuTarget& target,
                                int glibc_minor) {
  std::optional<Entry> best;
  Fit best_fit = Fit::kNone;
  for (const fs::path& cache : caches) {
    if (cache.empty() || best_fit == Fit::kDirect) continue;
    for (const Entry& entry : entries_in(folder_of(cache, slot))) {
      const Fit fit = fit_of(entry.architectures, entry.toolkit_version, target);
      if (fit > best_fit && entry.glibc_minor <= glibc_minor) {
        best = entry;
        best_fit = fit;
      }
    }
  }
  return best;
}

SlotWriter::SlotWriter(const fs::path& cache, Slot slot, const Observer& observer)
    : slot_(std::move(slot)), folder_(folder_of(cache, slot_)), lock_(open_lock(cache, folder_)) {
  FileLock::Attempt attempt = lock_.try_take();
  if (attempt == FileLock::Attempt::kBusy) {
    observer.tell("waiting for another build of " + slot_.op + " (" + name_of(slot_.backend) + ")");
  }
  for (; attempt == FileLock::Attempt::kBusy; attempt = lock_.try_take()) {
    observer.stop_if_cancelled();
    std::this_thread::sleep_for(Observer::kInterval);
  }
  // Without the lock, a scratch folder may belong to a build that is still running.
  if (attempt != FileLock::Attempt::kTaken) return;
  for (const fs::path& path : list_folder(folder_)) {
    std::error_code ignored;
    if (to_utf8(path.filename()).starts_with(ScratchFolder::kPrefix)) fs::remove_all(path, ignored);
  }
}

Entry SlotWriter::publish(const fs::path& library, const Toolchain& toolchain) const {
  const ScratchFolder scratch(folder_);
  const fs::path staged = scratch.path() / "entry";
  write_entry(staged, library, slot_.op, slot_.backend, toolchain);

  // Named by content, so a folder of that name holds the same library unless it is damaged.
  const fs::path variant = folder_ / sha256(read_file(library)).substr(0, kVariantDigits);
  if (!read_entry(variant)) fs::remove_all(variant);
  std::error_code error;
  fs::rename(staged, variant, error);
  std::optional<Entry> entry = read_entry(variant);
  if (!entry) throw Error("cannot add " + to_utf8(variant) + " to the cache: " + error.message());
  return std::move(*entry);
}

std::vector<Entry> list_entries(const fs::path& cache) {
  std::vector<Entry> entries;
  for (const fs::path& slot_folder : slots_in(cache)) {
    for (Entry& entry : entries_in(slot_folder)) entries.push_back(std::move(entry));
  }
  return entries;
}

Cleaned clean_cache(const fs::path& cache) {
  Cleaned cleaned;
  for (const fs::path& slot_folder : slots_in(cache)) {
    std::optional<FileLock> lock;
    if (is_file(slot_folder / kLockName) &&
        lock.emplace(slot_folder / kLockName).try_take() == FileLock::Attempt::kBusy) {
      ++cleaned.busy_slots;
      continue;
    }
    for (const Entry& entry : entries_in(slot_folder)) {
      ++cleaned.libraries;
      cleaned.bytes += entry.size;
    }
    fs::remove_all(slot_folder);
  }
  return cleaned;
}

}  // namespace opsmith
