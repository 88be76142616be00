// Three ways to encode on a GPU, from the fastest to the most general. All write the same bytes.
#pragma once

#include <numeric>

#include "common/check.cuh"
#include "common/quant/divide.cuh"

namespace opsmith::quant {

// The octets that a thread has in flight. Choosing a scale costs as much as a few values do, so all share one, except
// in NVFP4, whose groups are too small.
inline constexpr int kHeld = 4;

template <class Codec, int Octets>
inline constexpr int kRunAlignment = Codec::kAlignedCodes ? std::gcd(16, Octets* Codec::kBits) : 4;

template <class Codec, int Octets>
__device__ __forceinline__ void store_run(uint8_t* to, const Codec& codec, const Eight (&scaled)[Octets]) {
  constexpr int kBits = Codec::kBits;
  struct alignas(kRunAlignment<Codec, Octets>) {
    uint32_t words[Octets * kBits / 4];
  } run;
#pragma unroll
  for (int index = 0; index < Octets; index += 2) {
    const Octet<kBits> first = encode_each(codec, scaled[index]);
    const Octet<kBits> second = encode_each(codec, scaled[index + 1]);
    uint32_t* words = run.words + index * kBits / 4;
    if constexpr (kBits == 6) {
      words[0] = first.words[0];
      words[1] = first.words[1] | second.words[0] << 16;
      words[2] = second.words[0] >> 16 | second.words[1] << 16;
    } else {
#pragma unroll
      for (int word = 0; word < kBits / 4; ++word) {
        words[word] = first.words[word];
        words[kBits / 4 + word] = second.words[word];
      }
    }
  }
  *reinterpret_cast<decltype(run)*>(to) = run;
}

// A group stays in the registers of up to a block between its extremes and its codes, so memory is read once.
template <class Codec, int Octets, class Element>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    encode_in_registers(const __grid_constant__ Codec codec, EvenGroups<Codec> groups, const Element* __restrict__ x) {
  constexpr int kRun = Octets * kOctet;
  constexpr int kRuns = kHeld / Octets;
  constexpr int64_t kPerBlock = kHeld * kOctet * kThreads;
  const int64_t base = blockIdx.x * kPerBlock;
  const uint32_t count = groups.count_from(base, kPerBlock);
  const int lanes = (1 << groups.shift) / kRun;
  Packet<Element, kOctet> packets[kRuns][Octets];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    // Threads past the end repeat the last run, since their block needs them.
    const Element* from = x + base + min((run * kThreads + threadIdx.x) * kRun, count - kRun);
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet)
      packets[run][octet] = Packet<Element, kOctet>::load(from + octet * kOctet);
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const uint32_t offset = (run * kThreads + threadIdx.x) * kRun;
    Eight values[Octets];
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) values[octet] = widened(packets[run][octet]);
    Extremes extremes;
    add_extremes<Codec::kHasOffset>(extremes, packets[run], values);
    if (Octets == kHeld) share_extremes<Codec::kHasOffset>(extremes, lanes);
    if (offset >= count) return;
    const bool leads = (threadIdx.x & (lanes - 1)) == 0;
    divide<Codec>(values, Divisor<Codec::kHasOffset>(codec.choose(extremes, groups.group_at(base, offset), leads)),
                  extremes);
    store_run(groups.codes_at(base, offset), codec, values);
  }
}

// False if the job does not suit that kernel.
template <int Octets, class Codec>
bool launch_in_registers(cudaStream_t stream, const Codec& codec, const Encoding& job) {
  EvenGroups<Codec> even{};
  if (job.stochastic() || !job.layout.is_flat() || !is_aligned(job.x.data, 16) ||
      !even.describe(job.grid, Octets * kOctet, (Octets == kHeld ? kThreads : 1) * Octets * kOctet,
                     kRunAlignment<Codec, Octets>)) {
    return false;
  }
  const auto launch = [&](const auto* x) {
    using Element = std::remove_cvref_t<decltype(*x)>;
    encode_in_registers<Codec, Octets, Element>
        <<<blocks_for(ceil_div<int64_t>(even.count, kHeld * kOctet)), kThreads, 0, stream>>>(codec, even, x);
  };
  if (job.x.type == Type::kBfloat16) launch(job.x.as<Bfloat16>());
  if (job.x.type == Type::kFloat16) launch(job.x.as<Float16>());
  if (job.x.type == Type::kFloat32) launch(job.x.as<float>());
  return true;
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

// `team` threads read a group twice; the second time it comes from the cache.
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
    share_extremes<kSigned>(extremes, team);
    const Divisor<kSigned> divisor(codec.choose(extremes, group, member == 0 && begin < end));
    for (int64_t column = begin + member * kOctet; column < end && !scales_only; column += team * kOctet) {
      Eight values[] = {read_eight(job, row * grid.columns + column, valid_at(column))};
      divide<Codec>(values, divisor, extremes);
      write_codes(codec, job, row, column, values[0], valid_at(column));
    }
  }
}

template <class Codec>
__device__ __noinline__ float scale_one(const Codec& codec, const Encoding& job, int64_t row, int64_t column) {
  const Divisor<Codec::kHasOffset> divisor(codec.load(row * job.grid.groups + column / job.grid.group_size));
  return divide_slowly<Codec>(read_one(job, row * job.grid.columns + column), divisor);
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
  int team = 1;
  while (team < kThreads && 8 * team * kOctet <= group_size) team *= 2;
  return team;
}

template <class Codec>
void launch_encoding(cudaStream_t stream, const Codec& codec, const Encoding& job) {
  const Grid& grid = job.grid;
  if (grid.rows == 0 || grid.columns == 0) return;
  bool launched = launch_in_registers<kHeld>(stream, codec, job);
  if constexpr (Codec::kBits == 4 && Codec::kSignApart && Codec::kAlignedCodes) {
    launched = launched || launch_in_registers<2>(stream, codec, job);
  }
  if (!launched) {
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
