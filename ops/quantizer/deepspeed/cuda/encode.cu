// Chooses the one-pass kernel where a job's sizes and alignment allow it. The kernel here takes any job.
#include "deepspeed/cuda/held_groups.cuh"

namespace opsmith::deepspeed {
namespace {

__device__ __forceinline__ float sum_at(const EncodeJob& job, int64_t index) {
  const Parts& parts = job.parts;
  const Coding& coding = job.coding;
  const int64_t group = index / parts.groups.length;
  float sum = 0;
  float offset = 0;
#pragma unroll 1
  for (int part = 0; part < parts.count; ++part) {
    const Params params = coding.read(parts.params, part * parts.groups.count + group);
    const float code = coding.code(parts.codes, part * parts.groups.values() + index);
    sum = job.in_float16 ? add_in_float16(sum, params.decode(code)) : fmaf(code, params.step, sum);
    offset += params.offset;
  }
  return coding.asymmetric && !job.in_float16 ? sum + offset : sum;
}

__global__ void __launch_bounds__(kMostThreads) encode_any_groups(const EncodeJob job) {
  const int64_t length = job.groups.length;
  const int per_byte = 8 / job.coding.bits;
  for (int64_t group = blockIdx.x; group < job.groups.count; group += gridDim.x) {
    const int64_t destination = job.swizzle.destination(group);
    const int64_t from = group * length;
    const int64_t to = destination * length;
    const auto value_at = [&](int64_t at) {
      const float value = job.parts.count > 0 ? sum_at(job, from + at) : job.x.get(from + at);
      return job.error ? job.rounded(value + job.error.get(to + at)) : value;
    };
    const Coder coder(job.coding, range_in_block(length, value_at));
    if (threadIdx.x == 0) job.coding.write(job.params, destination, coder.params);
    for (int64_t byte = threadIdx.x; byte < job.coding.bytes_for(length); byte += blockDim.x) {
      uint32_t packed = 0;
#pragma unroll 1
      for (int64_t at = byte * per_byte; coder.is_finite() && at < (byte + 1) * per_byte; ++at) {
        const float value = value_at(at);
        const float code = coder.code_of(value, job.coding.half_levels());
        packed = packed << 4 | (static_cast<int>(code) & (2 * job.coding.half_levels() - 1));
        if (job.error)
          job.error.set(to + at, next_error(job.error.get(to + at), job.error_beta, value,
                                            job.rounded(coder.params.decode(code))));
      }
      job.codes[job.coding.bytes_for(to) + byte] = static_cast<uint8_t>(packed);
    }
  }
}

bool can_hold(const EncodeJob& job, int run) {
  const int64_t bytes = job.coding.bytes_for(run);
  const int64_t input_values = job.groups.values() * (job.parts.count > 0 ? job.parts.count : 1);
  return job.groups.length > 0 && job.groups.length <= kLargestTeam * kHeld && job.groups.length % run == 0 &&
         job.parts.groups.length % run == 0 && input_values / 8 <= kMostRuns && is_aligned(job.codes, bytes) &&
         is_aligned(job.parts.codes, bytes) && is_aligned(job.x.data, 16) && is_aligned(job.error.data, 16);
}

uint32_t team_size_for(int64_t length) {
  const auto needed = static_cast<uint32_t>(ceil_div<int64_t>(length, kHeld));
  if (needed > kWarpSize) return ceil_div<uint32_t>(needed, kWarpSize) * kWarpSize;
  uint32_t size = 1;
  while (size < needed) size *= 2;
  return size;
}

template <int Bits, int Count, bool Summing>
void launch_held(const Launcher& launcher, const EncodeJob& job) {
  // Small blocks keep some warps loading while others compute.
  constexpr uint32_t kThreads = 128;
  const uint32_t size = team_size_for(job.groups.length);
  const Teams teams{size,
                    size < kThreads ? kThreads / size : 1,
                    Divisor(size),
                    static_cast<uint32_t>(job.groups.length / Count),
                    Divisor(Summing ? job.parts.groups.length / Count : 1),
                    static_cast<uint32_t>(job.parts.groups.values() / Count),
                    static_cast<uint32_t>(job.parts.groups.count * job.coding.params_per_group())};
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(job.groups.count, teams.in_block));
  launcher.launch(encode_held_groups<Bits, Count, Summing>, {blocks, size * teams.in_block}, job, teams);
}

template <int Bits>
void launch(const Launcher& launcher, const EncodeJob& job) {
  constexpr int kWidestRun = 128 / Bits;
  if (!can_hold(job, 8)) return launcher.launch(encode_any_groups, block_for_each(job.groups), job);
  if (job.parts.count == 0) return launch_held<Bits, 8, false>(launcher, job);
  if (can_hold(job, kWidestRun)) return launch_held<Bits, kWidestRun, true>(launcher, job);
  launch_held<Bits, 8, true>(launcher, job);
}

__global__ void __launch_bounds__(kMostThreads) round_groups(const RoundJob job) {
  for (int64_t group = blockIdx.x; group < job.groups.count; group += gridDim.x) {
    const Floats x = job.x + group * job.groups.length;
    const Range range = range_in_block(job.groups.length, [&](int64_t at) { return x.get(at); });
    const Levels levels(job.coding, job.seed.stochastic(), range);
    if (!levels.exist()) continue;
    const RandomKey key = job.seed.key().with(static_cast<uint64_t>(group));
    for (int64_t at = threadIdx.x; at < job.groups.length; at += blockDim.x) {
      const float value = x.get(at);
      x.set(at, job.seed.stochastic() ? levels.drawn(value, key.around(at).draw(static_cast<uint32_t>(at)))
                                      : levels.nearest(value));
    }
  }
}

}  // namespace

void run(const Context& context, const EncodeJob& job) {
  if (job.coding.bits == 4) return launch<4>(Launcher(context), job);
  launch<8>(Launcher(context), job);
}

void run(const Context& context, const RoundJob& job) {
  Launcher(context).launch(round_groups, block_for_each(job.groups), job);
}

}  // namespace opsmith::deepspeed
