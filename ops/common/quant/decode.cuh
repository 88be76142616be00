// Decoding on a GPU. A thread takes eight codes, so that a warp writes whole lines.
#pragma once

#include "common/check.cuh"
#include "common/quant/octets.cuh"

namespace opsmith::quant {

inline constexpr int kOctetsInFlight = 4;

template <class Codec>
__global__ void __launch_bounds__(kThreads)
    decode_even_groups(const __grid_constant__ Codec codec, EvenGroups<Codec> groups, Floats out) {
  constexpr int64_t kPerBlock = kOctetsInFlight * kOctet * kThreads;
  const int64_t base = blockIdx.x * kPerBlock;
  const uint32_t count = groups.count_from(base, kPerBlock);
  Octet<Codec::kBits> octets[kOctetsInFlight];
  typename Codec::Stored stored[kOctetsInFlight];
#pragma unroll
  for (int turn = 0; turn < kOctetsInFlight; ++turn) {
    const uint32_t offset = min((turn * kThreads + threadIdx.x) * kOctet, count - kOctet);
    octets[turn] = load_octet<Codec::kBits>(groups.codes_at(base, offset));
    stored[turn] = codec.fetch(groups.group_at(base, offset));
  }
#pragma unroll
  for (int turn = 0; turn < kOctetsInFlight; ++turn) {
    const uint32_t offset = (turn * kThreads + threadIdx.x) * kOctet;
    if (offset < count)
      store_eight(out + base + offset, decode_each(codec, octets[turn], codec.scaling_of(stored[turn])));
  }
}

template <class Codec>
__device__ __noinline__ float decode_one(const Codec& codec, const Grid& grid, uint32_t code, int64_t row,
                                         int64_t column) {
  return codec.decode(code, codec.load(row * grid.groups + column / grid.group_size));
}

template <class Codec>
__device__ __forceinline__ Eight decode_octet_at(const Codec& codec, const Grid& grid, int64_t row, int64_t column,
                                                 int valid) {
  Eight eight;
  if (row < 0 || row >= grid.rows) {
    for (float& value : eight.at) value = not_a_number();
    return eight;
  }
  const auto octet = load_octet<Codec::kBits>(grid.codes + row * grid.pitch + column / kOctet * Codec::kBits, valid);
  const int64_t group = column / grid.group_size;
  if (column + valid <= (group + 1) * grid.group_size)
    return decode_each(codec, octet, codec.load(row * grid.groups + group));
#pragma unroll
  for (int place = 0; place < kOctet; ++place) {
    eight.at[place] = place < valid ? decode_one(codec, grid, octet.get(place), row, column + place) : 0.0F;
  }
  return eight;
}

template <class Codec>
__global__ void __launch_bounds__(kThreads)
    decode_any(const __grid_constant__ Codec codec, const __grid_constant__ Decoding job) {
  const int64_t octets = ceil_div<int64_t>(job.grid.columns, kOctet);
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < job.out_rows * octets;
       index += int64_t{gridDim.x} * kThreads) {
    const int64_t row = index / octets;
    const int64_t column = (index - row * octets) * kOctet;
    const int valid = static_cast<int>(min(job.grid.columns - column, int64_t{kOctet}));
    const Eight eight = decode_octet_at(codec, job.grid, job.chosen != nullptr ? job.chosen[row] : row, column, valid);
    const Floats to = job.out + (row * job.grid.columns + column);
    if (valid == kOctet && lies_on(to.data, 16)) {
      store_eight(to, eight);
      continue;
    }
#pragma unroll
    for (int place = 0; place < kOctet; ++place) {
      if (place < valid) to.set(place, eight.at[place]);
    }
  }
}

template <class Codec>
void launch_decoding(cudaStream_t stream, const Codec& codec, const Decoding& job) {
  if (job.out_rows == 0 || job.grid.columns == 0) return;
  EvenGroups<Codec> even{};
  if (job.chosen == nullptr && is_aligned(job.out.data, 16) &&
      even.describe(job.grid, kOctet, 1 << 30, kOctetAlignment<Codec::kBits>)) {
    decode_even_groups<<<blocks_for(ceil_div<int64_t>(even.count, kOctetsInFlight * kOctet)), kThreads, 0, stream>>>(
        codec, even, job.out);
  } else {
    decode_any<<<blocks_for(job.out_rows * ceil_div<int64_t>(job.grid.columns, kOctet)), kThreads, 0, stream>>>(codec,
                                                                                                                job);
  }
  check(cudaGetLastError(), "launching the decoder");
}

}  // namespace opsmith::quant
