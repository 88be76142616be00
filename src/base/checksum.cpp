#include "base/checksum.hpp"

#include <bit>
#include <cstring>

namespace opsmith {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kPrime1 = 0x9e3779b185ebca87;
constexpr uint64_t kPrime2 = 0xc2b2ae3d27d4eb4f;
constexpr uint64_t kPrime3 = 0x165667b19e3779f9;
constexpr uint64_t kPrime4 = 0x85ebca77c2b2ae63;
constexpr uint64_t kPrime5 = 0x27d4eb2f165667c5;
constexpr size_t kStripe = 32;

template <typename Word>
uint64_t take(std::string_view& bytes) {
  Word word = 0;
  std::memcpy(&word, &bytes.front(), sizeof word);
  bytes.remove_prefix(sizeof word);
  return word;
}

uint64_t mix(uint64_t lane, uint64_t word) { return std::rotl(lane + word * kPrime2, 31) * kPrime1; }

uint64_t take_stripes(std::string_view& bytes, uint64_t seed) {
  uint64_t lanes[] = {seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1};
  while (bytes.size() >= kStripe) {
    for (uint64_t& lane : lanes) lane = mix(lane, take<uint64_t>(bytes));
  }
  uint64_t sum = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) + std::rotl(lanes[3], 18);
  for (const uint64_t lane : lanes) sum = (sum ^ mix(0, lane)) * kPrime1 + kPrime4;
  return sum;
}

}  // namespace

uint64_t checksum(std::string_view bytes, uint64_t seed) {
  uint64_t sum = bytes.size();
  sum += bytes.size() >= kStripe ? take_stripes(bytes, seed) : seed + kPrime5;
  while (bytes.size() >= 8) sum = std::rotl(sum ^ mix(0, take<uint64_t>(bytes)), 27) * kPrime1 + kPrime4;
  if (bytes.size() >= 4) sum = std::rotl(sum ^ take<uint32_t>(bytes) * kPrime1, 23) * kPrime2 + kPrime3;
  while (!bytes.empty()) sum = std::rotl(sum ^ take<uint8_t>(bytes) * kPrime5, 11) * kPrime1;
  sum = (sum ^ sum >> 33) * kPrime2;
  sum = (sum ^ sum >> 29) * kPrime3;
  return sum ^ sum >> 32;
}

}  // namespace opsmith
