// Which tiles and k-tiles each cluster of Hopper's GEMM multiplies, and in which order.
#pragma once

#include "cuda/sm90/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

enum class Share { kWhole, kHelpers, kOwners };

// What a block multiplies in one main loop.
struct Work {
  int unit;
  KRange k_tiles;
  Share share;
};

// Goes through the work of one cluster.
class Schedule {
 public:
  // Only a grouped GEMM has fewer `units` than its tiling.
  OPSMITH_INLINE Schedule(const Tiling& tiling, int units, int cluster)
      : tiling_(tiling),
        cluster_(cluster),
        place_(cluster < tiling.stream_k.helpers ? cluster - tiling.stream_k.units : cluster),
        end_(units - tiling.stream_k.units +
             (cluster >= tiling.clusters - tiling.stream_k.units ? tiling.clusters : 0)) {}

  OPSMITH_INLINE bool is_done() const { return place_ >= end_; }
  OPSMITH_INLINE bool is_last() const { return next_place() >= end_; }
  OPSMITH_INLINE int number() const { return number_; }

  OPSMITH_INLINE void advance() {
    place_ = next_place();
    ++number_;
  }

  // For the block whose split has these k-tiles.
  OPSMITH_INLINE Work work(KRange k_tiles) const {
    const StreamK& stream_k = tiling_.stream_k;
    Work work{place_, k_tiles, Share::kWhole};
    if (place_ < 0) {
      work.unit += tiling_.units;
      work.k_tiles.first += k_tiles.count - stream_k.k_tiles;
      work.k_tiles.count = stream_k.k_tiles;
      work.share = Share::kHelpers;
    } else if (place_ >= tiling_.units - stream_k.units) {
      work.unit -= tiling_.clusters - stream_k.units;
      work.k_tiles.count -= stream_k.k_tiles;
      work.share = Share::kOwners;
    }
    return work;
  }

 private:
  OPSMITH_INLINE int next_place() const {
    const int helped = place_ + tiling_.stream_k.helpers;
    return place_ >= 0 ? place_ + tiling_.clusters : helped < 0 ? helped : cluster_;
  }

  const Tiling& tiling_;
  int cluster_;
  int place_;  // counts clusters through the waves; for a helper, units back from the end while it is negative
  int end_;
  int number_ = 0;
};

}  // namespace opsmith::inference::gemm::sm90
