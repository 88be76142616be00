// Stream-K's hand-over: TMA copies a helper's staged sums to the workspace, and from there to where the owner will
// stage its own.
#pragma once

#include "cuda/sm90/gemm/block.cuh"

namespace opsmith::inference::gemm::sm90 {

// Used by a whole warp.
class Handover {
 public:
  __device__ __forceinline__ Handover(const Block& block, int unit)
      : block_(block), bytes_(block.problem.shape.staged_bytes(block.tiling.tile_tokens)) {
    const Tiling& tiling = block.tiling;
    const int place = (tiling.units - 1 - unit) * tiling.cluster() + block.rank;
    flag_ = block.partial_sums + place * handed_bytes(block.problem.shape, tiling);
  }

  // After a barrier with the warps that staged the sums.
  __device__ __forceinline__ void send() const {
    if (elect_one()) {
      asm volatile(
          "fence.proxy.async.shared::cta;"
          "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
          "cp.async.bulk.commit_group;"
          "cp.async.bulk.wait_group 0;"
          "fence.proxy.async.global;"
          "st.release.gpu.global.u64 [%3], %4;" ::"l"(flag_ + kFlagBytes),
          "r"(shared_address(block_.staged())), "r"(bytes_), "l"(flag_), "l"(kSent)
          : "memory");
    }
    __syncwarp();
  }

  // Before this warp's arrival at `barrier`, whose phase then also waits for the sums.
  __device__ __forceinline__ void receive(TmaBarrier& barrier) const {
    // The vote tells the compiler that the lanes leave together.
    for (uint64_t flag = 0; !__all_sync(kAllLanes, flag == kSent);)
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(flag) : "l"(flag_) : "memory");
    if (!elect_one()) return;
    asm volatile(
        "fence.proxy.async.global;"
        "mbarrier.expect_tx.shared::cta.b64 [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(block_.staged())),
        "l"(flag_ + kFlagBytes), "r"(bytes_), "r"(shared_address(&barrier))
        : "memory");
    *reinterpret_cast<uint64_t*>(flag_) = 0;
  }

 private:
  // The owner clears the flag, and nothing has to before the first use: in each float type these bits are NaNs that no
  // arithmetic gives, so the workspace does not hold them.
  static constexpr uint64_t kSent = 0xff937fa5'7fb1ff8dULL;

  const Block& block_;
  int bytes_;
  char* flag_;
};

}  // namespace opsmith::inference::gemm::sm90
