#include "base/sha256.hpp"

#include <array>
#include <bit>
#include <cstdint>

namespace opsmith {
namespace {

using State = std::array<uint32_t, 8>;

constexpr size_t kBlockSize = 64;

// The fractions of the square roots of the first 8 primes, and of the cube roots of the first 64.
constexpr State kInitialState = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr std::array<uint32_t, 64> kRoundConstants = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void absorb(State& state, std::string_view block) {
  std::array<uint32_t, 64> words{};
  for (size_t at = 0; at < kBlockSize; ++at) words[at / 4] = words[at / 4] << 8 | static_cast<unsigned char>(block[at]);
  for (size_t at = 16; at < words.size(); ++at) {
    const uint32_t early = words[at - 15];
    const uint32_t late = words[at - 2];
    words[at] = words[at - 16] + (std::rotr(early, 7) ^ std::rotr(early, 18) ^ early >> 3) + words[at - 7] +
                (std::rotr(late, 17) ^ std::rotr(late, 19) ^ late >> 10);
  }

  State working = state;
  for (size_t round = 0; round < words.size(); ++round) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t choice = h + (std::rotr(e, 6) ^ std::rotr(e, 11) ^ std::rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                            kRoundConstants[round] + words[round];
    const uint32_t majority = (std::rotr(a, 2) ^ std::rotr(a, 13) ^ std::rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {choice + majority, a, b, c, d + choice, e, f, g};
  }
  for (size_t at = 0; at < state.size(); ++at) state[at] += working[at];
}

}  // namespace

std::string sha256(std::string_view message) {
  // A one bit, zeros, and the length in bits fill the last block.
  std::string padded = std::string(message) + '\x80';
  padded.append((2 * kBlockSize - 8 - padded.size() % kBlockSize) % kBlockSize, '\0');
  const uint64_t bits = uint64_t{message.size()} * 8;
  for (int shift = 56; shift >= 0; shift -= 8) padded += static_cast<char>(bits >> shift);

  State state = kInitialState;
  for (size_t at = 0; at < padded.size(); at += kBlockSize) absorb(state, std::string_view(padded).substr(at));

  std::string digits;
  for (const uint32_t word : state) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 0xf];
  }
  return digits;
}

}  // namespace opsmith
