// Encodes in one pass: a team of threads holds a group in registers while its range is found.
#pragma once

#include "deepspeed/cuda/range.cuh"
#include "deepspeed/cuda/runs.cuh"

namespace opsmith::deepspeed {

inline constexpr int kHeld = 32;  // values in a thread
inline constexpr int kLargestTeam = 768;

struct Teams {
  uint32_t size;  // a power of two, or whole warps
  uint32_t in_block;
  Divisor by_size;
  uint32_t runs_in_group;
  // These three are for sums.
  Divisor by_runs_in_part_group;
  uint32_t runs_in_part;
  uint32_t params_in_part;
};

// Every thread of the block calls it. Each call needs its own `of_warp`.
__device__ __forceinline__ float greatest_in_team(float value, uint32_t team, uint32_t size, float* of_warp) {
  if (size < kWarpSize) return reduce_lanes(value, Greater{}, 1, static_cast<int>(size));
  value = reduce_lanes(value, Greater{});
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const uint32_t warps = size / kWarpSize;
#pragma unroll 1
  for (uint32_t warp = 0; warp < warps; ++warp) value = Greater{}(value, of_warp[team * warps + warp]);
  return value;
}

__device__ __forceinline__ Range range_in_team(const float (&values)[kHeld], bool asymmetric, uint32_t team,
                                               uint32_t size) {
  __shared__ float of_warp[2][kLargestTeam / kWarpSize];
  if (asymmetric) {
    Range range;
#pragma unroll
    for (const float value : values) widen_range(range, value);
    return {-greatest_in_team(-range.low, team, size, of_warp[0]),
            greatest_in_team(range.high, team, size, of_warp[1])};
  }
  float magnitude = 0;
#pragma unroll
  for (const float value : values) magnitude = Greater{}(magnitude, fabsf(value));
  magnitude = greatest_in_team(magnitude, team, size, of_warp[0]);
  return {-magnitude, magnitude};
}

template <int Bits, int Count>
__device__ __forceinline__ void sum_run(const EncodeJob& job, const Teams& teams, uint32_t run, float* sums) {
  constexpr int kInFlight = 8;
  const auto* codes = reinterpret_cast<const Codes<Bits, Count>*>(job.parts.codes);
  const uint32_t first_param = teams.by_runs_in_part_group.divide(run) * job.coding.params_per_group();
#pragma unroll
  for (int at = 0; at < Count; ++at) sums[at] = 0;
#pragma unroll 1
  for (int first = 0; first < job.parts.count; first += kInFlight) {
    Codes<Bits, Count> loaded[kInFlight];
    float steps[kInFlight];
#pragma unroll
    for (int next = 0; next < kInFlight; ++next) {
      // Loading the last part again costs less than a branch, which would let the compiler put the loads off.
      const uint32_t part = min(first + next, job.parts.count - 1);
      loaded[next] = codes[part * teams.runs_in_part + run];
      steps[next] = job.parts.params[part * teams.params_in_part + first_param];
    }
    __syncwarp();  // no load may sink below this
#pragma unroll
    for (int next = 0; next < kInFlight; ++next) {
      if (next > 0 && first + next >= job.parts.count) break;
#pragma unroll
      for (int at = 0; at < Count; ++at) sums[at] = fmaf(loaded[next].at(at), steps[next], sums[at]);
    }
  }
  if (!job.coding.asymmetric) return;
  float offset = 0;
#pragma unroll 4
  for (int part = 0; part < job.parts.count; ++part)
    offset += job.parts.params[part * teams.params_in_part + first_param + 1];
#pragma unroll
  for (int at = 0; at < Count; ++at) sums[at] += offset;
}

template <int Bits, int Count>
__device__ __forceinline__ void sum_run_in_float16(const EncodeJob& job, const Teams& teams, uint32_t run,
                                                   float* sums) {
  const auto* codes = reinterpret_cast<const Codes<Bits, Count>*>(job.parts.codes);
  const uint32_t group = teams.by_runs_in_part_group.divide(run);
#pragma unroll
  for (int at = 0; at < Count; ++at) sums[at] = 0;
#pragma unroll 1
  for (int part = 0; part < job.parts.count; ++part) {
    const Codes<Bits, Count> loaded = codes[part * teams.runs_in_part + run];
    const Params params = job.coding.read(job.parts.params + part * teams.params_in_part, group);
#pragma unroll
    for (int at = 0; at < Count; ++at) sums[at] = add_in_float16(sums[at], params.decode(loaded.at(at)));
  }
}

// Errors move eight at a time whatever the run, which keeps them from taking many registers.
template <int Count>
__device__ __forceinline__ void add_errors(const EncodeJob& job, uint32_t run, float* values) {
#pragma unroll
  for (int first = 0; first < Count; first += 8) {
    float errors[8];
    read_runs<8>(job.error, {run * (Count / 8) + first / 8}, errors);
#pragma unroll
    for (int at = 0; at < 8; ++at) values[first + at] = job.rounded(values[first + at] + errors[at]);
  }
}

template <int Bits, int Count>
__device__ __forceinline__ void update_errors(const EncodeJob& job, uint32_t run, const float* values,
                                              const Codes<Bits, Count>& codes, const Params& params) {
#pragma unroll
  for (int first = 0; first < Count; first += 8) {
    float errors[8];
    read_runs<8>(job.error, {run * (Count / 8) + first / 8}, errors);
#pragma unroll
    for (int at = 0; at < 8; ++at)
      errors[at] =
          next_error(errors[at], job.error_beta, values[first + at], job.rounded(params.decode(codes.at(first + at))));
    write_run(job.error, run * (Count / 8) + first / 8, errors);
  }
}

// A thread that has no run, or a team that has no group, reads the last one again. That leaves the range as it is.
// The bound on threads is there to cap the registers: 80 for sums, otherwise 64.
template <int Bits, int Count, bool Summing>
__global__ void __launch_bounds__(Summing ? kLargestTeam : kMostThreads)
    encode_held_groups(const EncodeJob job, const Teams teams) {
  constexpr int kRuns = kHeld / Count;
  const uint32_t team = teams.by_size.divide(threadIdx.x);
  const uint32_t member = threadIdx.x - team * teams.size;
  const uint32_t own_group = blockIdx.x * teams.in_block + team;
  const uint32_t group = min(own_group, static_cast<uint32_t>(job.groups.count) - 1);
  const auto run_of = [&](uint32_t of_group, int run) {
    return of_group * teams.runs_in_group + min(member + run * teams.size, teams.runs_in_group - 1);
  };

  float values[kHeld];
  uint32_t sources[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    sources[run] = run_of(group, run);
    if constexpr (Summing) {
      if (job.in_float16) {
        sum_run_in_float16<Bits, Count>(job, teams, sources[run], values + run * Count);
      } else {
        sum_run<Bits, Count>(job, teams, sources[run], values + run * Count);
      }
    }
  }
  if constexpr (!Summing) read_runs<Count>(job.x, sources, values);
  const uint32_t destination = Summing ? group : job.swizzle.destination(group);
  if (job.error) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) add_errors<Count>(job, run_of(destination, run), values + run * Count);
  }

  const Coder coder(job.coding, range_in_team(values, job.coding.asymmetric, team, teams.size));
  if (own_group != group) return;
  if (member == 0) job.coding.write(job.params, destination, coder.params);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (member + run * teams.size >= teams.runs_in_group) break;
    const float* own = values + run * Count;
    const auto codes = job.coding.asymmetric
                           ? Codes<Bits, Count>::rounded([&](int at) { return coder.place_of(own[at]); })
                           : Codes<Bits, Count>::rounded([&](int at) { return own[at] * coder.scale; });
    reinterpret_cast<Codes<Bits, Count>*>(job.codes)[run_of(destination, run)] = codes;
    if (job.error && coder.is_finite()) update_errors(job, run_of(destination, run), own, codes, coder.params);
  }
}

}  // namespace opsmith::deepspeed
