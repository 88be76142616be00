// Built libraries on disk. A slot holds the builds of one content key, which differ in compiler, architectures and
// inputs:
//
//   <cache>/ops-v1/<op>-<back end>-<key>/<variant>/{<op>_<back end>.so or .dll, entry.json, inputs}
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "build/entry.hpp"
#include "build/inputs.hpp"
#include "build/observer.hpp"
#include "os/lock.hpp"
#include "resolve/gpu_target.hpp"

namespace opsmith {

struct Slot {
  std::string op;
  Backend backend = Backend::kCpu;
  std::string key;
  bool foreign = false;  // for another kind of machine, so this one's C library says nothing of its entries
  std::optional<Surroundings> surroundings{};  // that an entry's inputs must agree with
};

Slot slot_of(const std::string& op, const Blueprint& blueprint);

std::filesystem::path folder_of(const std::filesystem::path& cache, const Slot& slot);

// The intact, current entry that suits the target best and loads here, under glibc 2.N; of equals, the one in the
// earlier cache. It only reads, and does not ask who else can write there: find_trusted_entry does.
std::optional<Entry> find_entry(const std::vector<std::filesystem::path>& caches, const Slot& slot,
                                const GpuTarget& target, int glibc_minor);

// The turn to build one slot. It only saves duplicate work: publishing is safe without it.
class SlotWriter {
 public:
  // Waits for whoever builds the slot now, and clears away what a killed build left.
  SlotWriter(const std::filesystem::path& cache, Slot slot, const Observer& observer);

  const std::filesystem::path& folder() const { return folder_; }

  // Copies the library in. Readers see all of the entry or none of it.
  Entry publish(const std::filesystem::path& library, const Toolchain& toolchain, const Dependencies& dependencies = {},
                const std::string& inputs = {}) const;

 private:
  Slot slot_;
  std::filesystem::path folder_;
  std::unique_ptr<FileLock> lock_;
};

std::vector<Entry> list_entries(const std::filesystem::path& cache);

struct Cleaned {
  size_t libraries = 0;
  uintmax_t bytes = 0;
  size_t busy_slots = 0;  // left alone, because a build is running there
  size_t in_use = 0;      // left alone, because a program has the library loaded and the system is Windows
};

// Removes only what the builder made: the cache folder itself may hold other things.
Cleaned clean_cache(const std::filesystem::path& cache);

}  // namespace opsmith
