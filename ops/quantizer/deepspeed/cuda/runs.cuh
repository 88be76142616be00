// A run is 8, 16 or 32 neighbouring values of one group, which a thread moves with aligned vector instructions.
#pragma once

#include "common/packets.cuh"
#include "deepspeed/jobs.hpp"

namespace opsmith::deepspeed {

// Kernels number runs in 32 bits. More are left to the kernels that take any job.
inline constexpr int64_t kMostRuns = INT32_MAX;

// Divides numbers below 2^31 with one multiplication.
class Divisor {
 public:
  explicit Divisor(int64_t divisor) {
    while (int64_t{1} << (shift_ - 31) < divisor) ++shift_;
    factor_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, static_cast<uint64_t>(divisor)));
  }

  __device__ __forceinline__ uint32_t divide(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * factor_ >> shift_);
  }

 private:
  uint32_t factor_;
  int shift_ = 31;
};

template <int Bits, int Count>
struct alignas(Bits* Count / 8) Codes {
  static constexpr int kPerWord = 32 / Bits;

  uint32_t words[Count / kPerWord];

  // The bits are masked into the mantissa of a float whose exponent makes them count in ones, and that float is then
  // subtracted. It takes two full-speed instructions, where a conversion alone runs at an eighth of the speed.
  template <bool Signed = true>
  __device__ __forceinline__ float at(int index) const {
    const int place = (Bits == 4 ? index ^ 1 : index) % kPerWord * Bits;
    const int shift = place < 16 ? 0 : 16;
    const int lowest = place - shift;
    const uint32_t zero = (150U - lowest) << 23 | (Signed ? 1U << (lowest + Bits - 1) : 0);
    uint32_t bits;
    // (word & mask) ^ zero, which the compiler would make two instructions.
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
        : "=r"(bits)
        : "r"(words[index / kPerWord] >> shift), "r"(((1U << Bits) - 1) << lowest), "r"(zero));
    return __uint_as_float(bits) - __uint_as_float(zero);
  }

  // Rounds to nearest even and clamps. NaN becomes zero.
  template <class PlaceOf>
  __device__ __forceinline__ static Codes rounded(PlaceOf place_of) {
    Codes codes{};
    // Each instruction shifts a word up and puts two codes below, its first operand above its second.
#pragma unroll
    for (int index = Count - 2; index >= 0; index -= 2) {
      uint32_t& word = codes.words[index / kPerWord];
      const int even = __float2int_rn(place_of(index));
      const int odd = __float2int_rn(place_of(index + 1));
      if constexpr (Bits == 4) {
        asm("cvt.pack.sat.s4.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(even), "r"(odd));
      } else {
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(odd), "r"(even));
      }
    }
    return codes;
  }
};

// Reads several runs, with all their loads in flight together. `to` takes them end to end.
template <int Count, int Runs>
__device__ __forceinline__ void read_runs(Floats from, const uint32_t (&runs)[Runs], float* to) {
  with_element(from.type, [&](auto element) {
    using Run = Packet<decltype(element), Count>;
    Run loaded[Runs];
#pragma unroll
    for (int run = 0; run < Runs; ++run) loaded[run] = from.as<const Run>()[runs[run]];
#pragma unroll
    for (int at = 0; at < Runs * Count; ++at) to[at] = loaded[at / Count][at % Count];
  });
}

template <int Count>
__device__ __forceinline__ void write_run(Floats to, uint32_t run, const float (&values)[Count]) {
  Packet<float, Count> wide;
#pragma unroll
  for (int at = 0; at < Count; ++at) wide.words[at] = __float_as_uint(values[at]);
  with_element(to.type, [&](auto element) {
    using Run = Packet<decltype(element), Count>;
    to.as<Run>()[run] = Run::rounded(wide);
  });
}

}  // namespace opsmith::deepspeed
