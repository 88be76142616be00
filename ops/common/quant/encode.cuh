// Three ways to encode on a GPU, from the fastest to the most general. All write the same bytes.
#pragma once

#include "common/check.cuh"
#include "common/quant/divide.cuh"

namespace opsmith::quant {

// The values that a thread holds at once, and how many such runs it has in flight.
inline constexpr int kRun = 2 * kOctet;
inline constexpr int kRuns = 2;

template <class Codec>
inline constexpr int kRunAlignment = !Codec::kAlignedCodes ? 4
                                     : Codec::kBits == 8   ? 16
                                     : Codec::kBits == 6   ? 4
                                                           : 8;

template <class Codec>
__device__ __forceinline__ void store_run(uint8_t* to, const Octet<Codec::kBits>& first,
                                          const Octet<Codec::kBits>& second) {
  constexpr int kWords = Codec::kBits / 2;
  struct alignas(kRunAlignment<Codec>) {
    uint32_t words[kWords];
  } run;
  if constexpr (Codec::kBits == 6) {
    run = {{first.words[0], first.words[1] | second.words[0] << 16, second.words[0] >> 16 | second.words[1] << 16}};
  } else {
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      run.words[word] = (word < kWords / 2 ? first : second).words[word % (kWords / 2)];
  }
  *reinterpret_cast<decltype(run)*>(to) = run;
}

// A group stays in the registers of up to a warp between its extremes and its codes, so memory is read once.
template <class Codec, class Element>
__global__ void __launch_bounds__(kThreads)
    encode_in_registers(const __grid_constant__ Codec codec, EvenGroups groups, const Element* __restrict__ x) {
  const int64_t first = (int64_t{blockIdx.x} * (kRuns * kThreads) + threadIdx.x) * kRun;
  const int lanes = (1 << groups.shift) / kRun;
  Packet<Element, kOctet> packets[kRuns][2];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    // Threads past the end repeat the last run, since their warp needs them.
    const Element* from = x + min(first + run * kThreads * kRun, groups.count - kRun);
    packets[run][0] = Packet<Element, kOctet>::load(from);
    packets[run][1] = Packet<Element, kOctet>::load(from + kOctet);
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int64_t index = first + run * kThreads * kRun;
    const bool inside = index < groups.count;
    Eight values[2] = {widened(packets[run][0]), widened(packets[run][1])};
    Extremes extremes;
    add_extremes<Codec::kHasOffset>(extremes, values);
    share_extremes<Codec::kHasOffset>(extremes, lanes);
    const bool leads = inside && (threadIdx.x & (lanes - 1)) == 0;
    divide(values, Divisor<Codec::kHasOffset>(codec.choose(extremes, index >> groups.shift, leads)));
    if (inside)
      store_run<Codec>(groups.codes_at<Codec::kBits>(index), encode_each(codec, values[0]),
                       encode_each(codec, values[1]));
  }
}

static __device__ __noinline__ float read_one(const Encoding& job, int64_t index) {
  return job.x.get(job.layout.offset(index));
}

// The places past `valid` repeat the first value, which leaves the extremes alone.
__device__ __forceinline__ Eight read_eight(const Encoding& job, int64_t index, int valid) {
  if (valid == kOctet && job.layout.is_flat() && lies_on((job.x + index).data, 16)) return load_eight(job.x + index);
  Eight eight;
#pragma unroll
  for (int place = 0; place < kOctet; ++place)
    eight.at[place] = place < valid ? read_one(job, index + place) : eight.at[0];
  return eight;
}

template <class Codec>
__device__ __forceinline__ void write_codes(const Codec& codec, const Encoding& job, int64_t row, int64_t column,
                                            Eight scaled, int valid) {
  Octet<Codec::kBits> octet;
#pragma unroll
  for (int place = 0; place < kOctet; ++place) scaled.at[place] = place < valid ? scaled.at[place] : 0.0F;
  if (job.stochastic()) {
    const RandomKey key = job.key_at(row, column);
#pragma unroll
    for (int place = 0; place < kOctet; ++place)
      octet.put(place, codec.encode(scaled.at[place], key.draw(static_cast<uint32_t>(column) + place)));
  } else {
    octet = encode_each(codec, scaled);
  }
  store_octet(job.grid.codes + row * job.grid.pitch + column / kOctet * Codec::kBits, octet, valid);
}

// `team` threads, which are up to a warp or else a block, read a group twice; the second time it comes from the cache.
template <class Codec>
__global__ void __launch_bounds__(kThreads)
    encode_by_teams(const __grid_constant__ Codec codec, const __grid_constant__ Encoding job, int team,
                    bool scales_only) {
  constexpr bool kSigned = Codec::kHasOffset;
  const Grid& grid = job.grid;
  const int teams = kThreads / team;
  const int member = threadIdx.x % team;
  for (int64_t base = int64_t{blockIdx.x} * teams; base < grid.rows * grid.groups; base += int64_t{gridDim.x} * teams) {
    const int64_t group = base + threadIdx.x / team;
    const int64_t row = group / grid.groups;
    const int64_t begin = (group - row * grid.groups) * grid.group_size;
    const int64_t end = row < grid.rows ? min(begin + grid.group_size, grid.columns) : begin;
    const auto valid_at = [&](int64_t column) { return static_cast<int>(min(end - column, int64_t{kOctet})); };

    Extremes extremes;
    for (int64_t column = begin + member * kOctet; column < end; column += team * kOctet) {
      const Eight values[] = {read_eight(job, row * grid.columns + column, valid_at(column))};
      add_extremes<kSigned>(extremes, values);
    }
    if (team == kThreads) {
      extremes.high = reduce_block(extremes.high, Max{}, Extremes{}.high);
      if (kSigned) extremes.low = ~reduce_block(~extremes.low, Max{}, ~Extremes{}.low);
    } else {
      share_extremes<kSigned>(extremes, team);
    }
    const Divisor<kSigned> divisor(codec.choose(extremes, group, member == 0 && begin < end));
    for (int64_t column = begin + member * kOctet; column < end && !scales_only; column += team * kOctet) {
      Eight values[] = {read_eight(job, row * grid.columns + column, valid_at(column))};
      divide(values, divisor);
      write_codes(codec, job, row, column, values[0], valid_at(column));
    }
  }
}

template <class Codec>
__device__ __noinline__ float scale_one(const Codec& codec, const Encoding& job, int64_t row, int64_t column) {
  const Divisor<Codec::kHasOffset> divisor(codec.load(row * job.grid.groups + column / job.grid.group_size));
  return divide_slowly(read_one(job, row * job.grid.columns + column), divisor);
}

// For groups that share bytes with their neighbours. The scales have been stored already.
template <class Codec>
__global__ void __launch_bounds__(kThreads)
    encode_across_groups(const __grid_constant__ Codec codec, const __grid_constant__ Encoding job) {
  const int64_t octets = ceil_div<int64_t>(job.grid.columns, kOctet);
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < job.grid.rows * octets;
       index += int64_t{gridDim.x} * kThreads) {
    const int64_t row = index / octets;
    const int64_t column = (index - row * octets) * kOctet;
    const int valid = static_cast<int>(min(job.grid.columns - column, int64_t{kOctet}));
    Eight scaled{};
#pragma unroll
    for (int place = 0; place < kOctet; ++place) {
      if (place < valid) scaled.at[place] = scale_one(codec, job, row, column + place);
    }
    write_codes(codec, job, row, column, scaled, valid);
  }
}

// Enough threads that each has a few octets.
inline int team_for(int64_t group_size) {
  if (group_size > 2048) return kThreads;
  int team = 1;
  while (team < kWarpSize && 2 * team * kRun <= group_size) team *= 2;
  return team;
}

template <class Codec>
void launch_encoding(cudaStream_t stream, const Codec& codec, const Encoding& job) {
  const Grid& grid = job.grid;
  if (grid.rows == 0 || grid.columns == 0) return;
  EvenGroups even{};
  if (!job.stochastic() && job.layout.is_flat() && is_aligned(job.x.data, 16) &&
      even.describe(grid, Codec::kBits, kRun, kWarpSize * kRun, kRunAlignment<Codec>)) {
    const unsigned blocks = blocks_for(ceil_div<int64_t>(even.count, kRuns * kRun));
    if (job.x.type == Type::kBfloat16)
      encode_in_registers<<<blocks, kThreads, 0, stream>>>(codec, even, job.x.as<Bfloat16>());
    if (job.x.type == Type::kFloat16)
      encode_in_registers<<<blocks, kThreads, 0, stream>>>(codec, even, job.x.as<Float16>());
    if (job.x.type == Type::kFloat32)
      encode_in_registers<<<blocks, kThreads, 0, stream>>>(codec, even, job.x.as<float>());
  } else {
    const bool shares_bytes = grid.groups > 1 && grid.group_size % kOctet != 0;
    const int team = team_for(grid.group_size);
    encode_by_teams<<<blocks_for(grid.rows * grid.groups * team), kThreads, 0, stream>>>(codec, job, team,
                                                                                         shares_bytes);
    if (shares_bytes) {
      encode_across_groups<<<blocks_for(grid.rows * ceil_div<int64_t>(grid.columns, kOctet)), kThreads, 0, stream>>>(
          codec, job);
    }
  }
  check(cudaGetLastError(), "launching the encoder");
}

}  // namespace opsmith::quant
