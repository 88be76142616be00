// The grouped GEMV: the dense one's block (cuda/gemv/kernel.cuh), for a group of up to 16 slots of one expert.
//
// The grid is (block of rows, 1, group). The groups are numbered in the slots' order, and an expert that nobody chose
// has none, so its weights are never read. One with more slots has several, which run side by side and share its
// weights in the L2 cache. The host knows only a bound on their number, and the blocks past the last end at once.
#include "cuda/gemv/kernel.cuh"
#include "cuda/moe/grouped.cuh"
#include "cuda/moe/top_k.cuh"

namespace opsmith::inference::moe {
namespace {

// One warp finds it for the block, since the L2 cache serves a line to only one reader at a time.
struct Found {
  int expert;
  int first_slot;
  int slots;
};
static_assert(sizeof(gemv::Header) + sizeof(Found) <= gemv::kHeaderBytes);

__device__ __forceinline__ void find_group(const Groups& groups, int group_slots, Found& found) {
  constexpr int kTogether = 4;
  const int lane = threadIdx.x;
  if (lane == 0) found = {};
  __syncwarp();
  int wanted = blockIdx.z;
  int last_end = 0;
#pragma unroll 1
  for (int first = 0; first < groups.experts && wanted >= 0; first += kTogether * kWarpSize) {
    int ends[kTogether];
#pragma unroll
    for (int index = 0; index < kTogether; ++index) {
      const int64_t* end = groups.ends + min(first + index * kWarpSize + lane, groups.experts - 1);
      ends[index] = __ldcg(reinterpret_cast<const int*>(end));  // the low half
    }
#pragma unroll
    for (int index = 0; index < kTogether; ++index) {
      const int end = min(max(ends[index], 0), groups.slots);
      const int below = __shfl_up_sync(kAllLanes, end, 1);
      const int start = lane == 0 ? last_end : below;
      last_end = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      const int count = ceil_div(max(end - start, 0), group_slots);
      const int through = scan_lanes(count);
      if (wanted < through && wanted >= through - count) {
        const int slot = start + (wanted - (through - count)) * group_slots;
        found = {first + index * kWarpSize + lane, slot, min(end - slot, group_slots)};
      }
      wanted -= __shfl_sync(kAllLanes, through, kWarpSize - 1);
    }
  }
}

// It lets the next kernel start only after its own wait, so that one finds the routes settled.
template <int LineTiles, bool Converts>
__global__ void __launch_bounds__(gemv::max_warps(LineTiles, gemv::kArchitecture) * kWarpSize, 1)
    grouped_gemv(const __grid_constant__ gemv::Problem problem, const __grid_constant__ Groups groups) {
  extern __shared__ __align__(128) char grouped_room[];
  auto& found = *reinterpret_cast<Found*>(grouped_room + sizeof(gemv::Header));
  if (blockIdx.x == 0) prefetch_offsets(groups.strides, groups.experts);
  if (!groups.are_settled) wait_for_earlier_kernels();
  if (threadIdx.x < kWarpSize) find_group(groups, problem.tokens, found);
  __syncthreads();
  if (found.slots == 0) return wait_for_earlier_kernels();
  const gemv::Group group{found.slots, true, found.expert, found.first_slot, groups.strides, groups.input_rows};
  gemv::run_block<LineTiles, Converts>(problem, group, grouped_room, gemv::Hooks{});
}

}  // namespace

void launch_gemv(const Launcher& launcher, const gemv::Problem& problem, const Groups& groups, int count) {
  const auto kernel = problem.lines == nullptr ? grouped_gemv<1, true> : grouped_gemv<2, false>;
  launcher.overlapped(kernel, gemv::grid_of(problem.tiling, count), problem, groups);
}

}  // namespace opsmith::inference::moe
