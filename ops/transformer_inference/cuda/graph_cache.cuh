// CUDA graphs by key. Instantiating one costs as much as launching its kernels several times, and an engine's batch
// size may never come again, so a key earns its graph by being asked for repeatedly.
#pragma once

#include <algorithm>
#include <vector>

#include "common/launch.cuh"

namespace opsmith::inference {

// Not safe from several threads.
template <class Key>
class GraphCache {
 public:
  // Puts the kernels of launch_all(launcher) on the stream. Equal keys must stand for equal launches.
  template <class LaunchAll>
  void run(Launcher launcher, const Key& key, LaunchAll launch_all) {
    if (is_capturing(launcher.stream)) return launch_all(launcher);
    Entry& entry = entry_for(key);
    if (!entry.graph) {
      if (++entry.uses <= kDirectUses) return launch_all(launcher);
      KernelChain chain;
      launcher.graph = &chain;
      launch_all(launcher);
      entry.graph = chain.instantiate();
    }
    check(cudaGraphLaunch(entry.graph.get(), launcher.stream), "replaying a step");
  }

 private:
  static constexpr int kDirectUses = 3;
  static constexpr size_t kMaxEntries = 64;

  struct Entry {
    Key key;
    int uses = 0;
    ExecutableGraph graph;
  };

  static bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream, &status), "querying the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  Entry& entry_for(const Key& key) {
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found != entries_.end()) {
      std::rotate(found, found + 1, entries_.end());
    } else {
      if (entries_.size() == kMaxEntries) entries_.erase(entries_.begin());
      entries_.push_back({key, 0, nullptr});
    }
    return entries_.back();
  }

  std::vector<Entry> entries_;  // the most recently used last
};

}  // namespace opsmith::inference
