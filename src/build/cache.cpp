#include "build/cache.hpp"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/content_key.hpp"
#include "build/trial_record.hpp"
#include "os/exposure.hpp"
#include "os/files.hpp"
#include "os/tree.hpp"
#include "resolve/target.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr const char* kLayout = "ops-v1";
constexpr const char* kLockName = "lock";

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

// Where the inputs cannot be checked, as in a cache that was copied here, an entry is taken on trust, unless the slot
// also has one of other inputs: then there is no telling which is meant.
std::vector<Entry> current_entries(const fs::path& cache, const Slot& slot) {
  std::vector<Entry> entries = entries_in(folder_of(cache, slot));
  if (!slot.surroundings) return entries;
  std::map<std::string, Currency> records;
  for (const Entry& entry : entries) {
    if (!records.contains(entry.inputs)) records[entry.inputs] = currency_of(entry.inputs, *slot.surroundings);
  }
  std::erase_if(records, [](const auto& record) { return record.second == Currency::kStale; });
  if (records.size() > 1)
    std::erase_if(records, [](const auto& record) { return record.second != Currency::kCurrent; });
  std::erase_if(entries, [&](const Entry& entry) { return !records.contains(entry.inputs); });
  return entries;
}

// A cache that is shared already stays so, as far as the umask has it. Any other is its user's alone.
void make_slot(const fs::path& cache, const fs::path& slot_folder) {
  std::error_code error;
  if (fs::is_directory(cache, error) && find_exposure(cache)) fs::create_directories(slot_folder, error);
  make_folders(slot_folder);
}

std::unique_ptr<FileLock> open_lock(const fs::path& cache, const fs::path& slot_folder) {
  const std::string fix = "\n  fix: set OPSMITH_CACHE to a folder that you can write to";
  if (cache.empty()) throw Error("there is no home folder to keep built ops in" + fix);
  try {
    make_slot(cache, slot_folder);
    return std::make_unique<FileLock>(slot_folder / kLockName);
  } catch (const Error& failure) {
    throw Error("cannot write to the cache " + to_utf8(cache) + "\n  " + failure.what() + fix);
  }
}

bool is_usable(const Entry& entry) { return has_its_libraries(entry) && is_intact(entry); }

// False if a part is in use, which Windows does not remove.
bool remove_unless_in_use(const fs::path& path) {
  const std::error_code fault = remove_tree(path);
  if (fault && !is_in_use(fault)) throw Error("cannot remove " + to_utf8(path) + ": " + fault.message());
  return !fault;
}

// Named by content, so a folder of that name holds the same library unless it is damaged. A damaged one that is in use
// loses its record, which ends it as an entry, and the new one goes beside it.
fs::path place_for(const fs::path& slot_folder, const std::string& name) {
  for (int attempt = 1;; ++attempt) {
    fs::path variant = slot_folder / path_from_utf8(attempt == 1 ? name : name + "-" + std::to_string(attempt));
    const std::optional<Entry> old = read_entry(variant);
    if ((old && is_usable(*old)) || remove_unless_in_use(variant)) return variant;
  }
}

// The library goes first, so that an entry that is in use stays whole. True if all but the lock is gone.
bool empty_slot(const fs::path& slot_folder, Cleaned& cleaned) {
  const size_t in_use_before = cleaned.in_use;
  for (const fs::path& path : list_folder(slot_folder)) {
    if (path.filename() == kLockName) continue;
    const std::optional<Entry> entry = read_entry(path);
    if ((entry && !remove_unless_in_use(entry->library)) || !remove_unless_in_use(path)) {
      ++cleaned.in_use;
    } else if (entry) {
      ++cleaned.libraries;
      cleaned.bytes += entry->size;
    }
  }
  return cleaned.in_use == in_use_before;
}

}  // namespace

Slot slot_of(const std::string& op, const Blueprint& blueprint) {
  Slot slot{op, blueprint.backend, content_key(blueprint), is_foreign(blueprint.platform)};
  if (blueprint.records_inputs) slot.surroundings = surroundings_of(blueprint);
  return slot;
}

fs::path folder_of(const fs::path& cache, const Slot& slot) {
  return cache / kLayout / path_from_utf8(slot.op + "-" + name_of(slot.backend) + "-" + slot.key);
}

std::optional<Entry> find_entry(const std::vector<fs::path>& caches, const Slot& slot, const GpuTarget& target,
                                int glibc_minor) {
  // The best fit first, so that as a rule one library is read.
  for (const Fit wanted : {Fit::kDirect, Fit::kThroughPtx}) {
    for (const fs::path& cache : caches) {
      if (cache.empty()) continue;
      for (Entry& entry : current_entries(cache, slot)) {
        const bool fits = fit_of(entry.architectures, entry.toolkit_version, target) == wanted;
        if (fits && entry.glibc_minor <= glibc_minor && is_usable(entry)) return std::move(entry);
      }
    }
  }
  return std::nullopt;
}

SlotWriter::SlotWriter(const fs::path& cache, Slot slot, const Observer& observer)
    : slot_(std::move(slot)), folder_(folder_of(cache, slot_)) {
  // Opened anew each time, since the cache may be cleaned meanwhile.
  const auto try_take = [&] {
    lock_ = open_lock(cache, folder_);
    return lock_->try_take();
  };
  FileLock::Attempt attempt = try_take();
  if (attempt == FileLock::Attempt::kBusy) {
    observer.tell("waiting for another build of " + slot_.op + " (" + name_of(slot_.backend) + ")");
  }
  for (; attempt == FileLock::Attempt::kBusy; attempt = try_take()) {
    observer.stop_if_cancelled();
    std::this_thread::sleep_for(Observer::kInterval);
  }
  // Without the lock, a scratch folder may belong to a build that is still running.
  if (attempt != FileLock::Attempt::kTaken) return;
  for (const fs::path& path : list_folder(folder_)) {
    if (to_utf8(path.filename()).starts_with(ScratchFolder::kPrefix)) static_cast<void>(remove_tree(path));
  }
}

Entry SlotWriter::publish(const fs::path& library, const Toolchain& toolchain, const Dependencies& dependencies,
                          const std::string& inputs) const try {
  const ScratchFolder scratch(folder_);
  const fs::path staged = scratch.path() / "entry";
  write_entry(staged, library, slot_.op, slot_.backend, toolchain, dependencies, inputs);

  const fs::path variant = place_for(folder_, entry_name(library, inputs));
  const std::error_code error = move_path(staged, variant);
  std::optional<Entry> entry = read_entry(variant);
  if (!entry) throw Error("cannot add " + to_utf8(variant) + " to the cache: " + error.message());
  return std::move(*entry);
} catch (const Error& error) {
  throw Error(std::string(error.what()) +
              "\n  fix: make room on that disk, or set OPSMITH_CACHE to a folder on another");
}

std::vector<Entry> list_entries(const fs::path& cache) {
  std::vector<Entry> entries;
  for (const fs::path& slot_folder : slots_in(cache)) {
    for (Entry& entry : entries_in(slot_folder)) entries.push_back(std::move(entry));
  }
  return entries;
}

Cleaned clean_cache(const fs::path& cache) {
  forget_trials(cache);
  Cleaned cleaned;
  for (const fs::path& slot_folder : slots_in(cache)) {
    std::optional<FileLock> lock;
    if (is_file(slot_folder / kLockName) &&
        lock.emplace(slot_folder / kLockName).try_take() == FileLock::Attempt::kBusy) {
      ++cleaned.busy_slots;
      continue;
    }
    if (!empty_slot(slot_folder, cleaned) || remove_unless_in_use(slot_folder)) continue;
    // Some file systems of Windows keep the folder until our own lock is closed.
    lock.reset();
    if (list_folder(slot_folder).empty()) remove_unless_in_use(slot_folder);
  }
  return cleaned;
}

}  // namespace opsmith
