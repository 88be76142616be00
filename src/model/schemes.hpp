// config.json's quantization_config, as the ways in which a checkpoint's matrices may be stored.
#pragma once

#include <cstdint>
#include <vector>

namespace opsmith::model {

class Settings;

// For N outputs, K inputs and G groups of inputs. A word is an int32 of unsigned codes, the first in its lowest bits.
//
//             codes                                  scales                zero points
//   kGptq     qweight [words of K, N]                scales [G, N]         qzeros [G, words of N]
//   kAwq      qweight [K, words of N]                the same              the same
//   kWords    weight_packed [N, words of K]          weight_scale [N, G]   weight_zero_point [words of N, G]
//   kBytes    weight [N, K], int8 or E4M3            the same              weight_zero_point [N, G], int8
//
// An AWQ word holds outputs 0, 2, 4, 6, 1, 3, 5, 7. The last two layouts may have one scale for a block of rows.
enum class Layout : uint8_t { kGptq, kAwq, kWords, kBytes };

// GPTQ's first format stores zero points less one. AutoGPTQ subtracts it from each code, and GPTQModel from all the
// codes of a word at once, so that a zero point of 0 borrows from the next.
enum class ZeroOffset : uint8_t { kNone, kByCode, kByWord };

struct Scheme {
  static constexpr int64_t kAll = int64_t{1} << 30;

  Layout layout = Layout::kBytes;
  bool is_fp8 = false;
  int64_t bits = 8;
  // What shares a scale.
  int64_t block_rows = 1;
  int64_t block_columns = kAll;
  bool has_zero_points = false;
  ZeroOffset zero_offset = ZeroOffset::kNone;
  bool needs_group_indices = false;  // desc_act

  bool is_column_major() const { return layout == Layout::kGptq || layout == Layout::kAwq; }
  bool operator==(const Scheme&) const = default;
};

// Every scheme that the object gives to any module. Throws Error, naming the key, for one that opsmith lacks.
std::vector<Scheme> read_schemes(const Settings& settings);

}  // namespace opsmith::model
