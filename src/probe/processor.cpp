#include "probe/processor.hpp"

#include <array>
#include <cstdint>
#include <cstring>
#include <fstream>

#include "os/fields.hpp"

#if defined(_M_X64) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace opsmith {
namespace {

#if defined(__x86_64__) || defined(_M_X64)

using Registers = std::array<uint32_t, 4>;  // eax to edx

#ifdef _MSC_VER

Registers ask_leaf(uint32_t leaf) {
  int words[4] = {};
  __cpuidex(words, static_cast<int>(leaf), 0);
  Registers registers{};
  std::memcpy(registers.data(), words, sizeof words);
  return registers;
}

bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

bool has_avx2() {
  constexpr uint32_t kFmaXsaveAvx = 1U << 12 | 1U << 27 | 1U << 28;
  return ask_leaf(0)[0] >= 7 && has_all(ask_leaf(1)[2], kFmaXsaveAvx) && has_all(_xgetbv(0), 0x6) &&
         has_all(ask_leaf(7)[1], 1U << 5);
}

bool has_avx512() {
  constexpr uint32_t kFDqBwVl = 1U << 16 | 1U << 17 | 1U << 30 | 1U << 31;
  return has_all(_xgetbv(0), 0xe6) && has_all(ask_leaf(7)[1], kFDqBwVl);
}

#else

Registers ask_leaf(uint32_t leaf) {
  Registers registers{};
  __cpuid_count(leaf, 0, registers[0], registers[1], registers[2], registers[3]);
  return registers;
}

bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

#endif

std::string brand() {
  constexpr uint32_t kExtended = 0x80000000;
  if (ask_leaf(kExtended)[0] < kExtended + 4) return {};
  const std::array parts = {ask_leaf(kExtended + 2), ask_leaf(kExtended + 3), ask_leaf(kExtended + 4)};
  std::array<char, sizeof parts + 1> text{};
  std::memcpy(text.data(), parts.data(), sizeof parts);
  return first_line_of(text.data());
}

#else

std::string brand() { return {}; }

#endif

}  // namespace

std::string processor_name() {
  // Reads no further than the first core, since the kernel is slow to describe hundreds.
  std::ifstream cores("/proc/cpuinfo");
  for (std::string line; std::getline(cores, line) && !line.empty();) {
    if (const auto name = field_of(line, "model name")) return *name;
  }
  return brand();
}

std::vector<std::string> instruction_sets() {
#if defined(__aarch64__) || defined(_M_ARM64)
  return {"neon"};
#elif defined(__x86_64__) || defined(_M_X64)
  if (!has_avx2()) return {};
  if (has_avx512()) return {"avx2", "avx512"};
  return {"avx2"};
#else
  return {};
#endif
}

}  // namespace opsmith
