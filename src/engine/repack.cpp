// Packed codes are unsigned, with the middle one for 0, so flipping each one's top bit gives two's complement. GPTQ's
// and AWQ's are also transposed, in bands of as many inputs as fill a cache line of each row:
//
//   GPTQ   16 rows of words in the file     word (k, n) -> word k of row n
//   AWQ    128 rows of words in the file    eight words (k..k+7, n), a square of nibbles -> one word of eight rows
#include "engine/repack.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "engine/share_out.hpp"
#include "model/cast.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

constexpr int64_t kBandWords = 16;
constexpr int64_t kWordBytes = 4;
constexpr int64_t kBatchBytes = int64_t{1} << 18;  // of rows that a thread takes at once
// The output that each nibble of an AWQ word belongs to, and the reverse.
constexpr std::array<int, 8> kAwqOutputs = {0, 2, 4, 6, 1, 3, 5, 7};
constexpr std::array<int, 8> kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

// Nibble j of word i changes places with nibble i of word j, by swapping ever smaller blocks.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  for (const auto& [step, mask] : {std::pair{4, 0x0000ffffU}, {2, 0x00ff00ffU}, {1, 0x0f0f0f0fU}}) {
    for (int low = 0; low < 8; ++low) {
      if ((low & step) != 0) continue;
      const uint32_t difference = (words[low] >> 4 * step ^ words[low + step]) & mask;
      words[low] ^= difference << 4 * step;
      words[low + step] ^= difference;
    }
  }
}

class Repacker {
 public:
  Repacker(const model::PackedMatrix& matrix, std::span<const int32_t> row_order, const runtime::Threads& threads)
      : matrix_(matrix),
        scheme_(matrix.scheme),
        threads_(threads),
        row_bytes_(matrix.row_bytes()),
        blocks_(matrix.column_blocks()),
        mask_((1U << scheme_.bits) - 1),
        has_unpacked_zero_points_(scheme_.has_zero_points && matrix.zero_points->dtype == "I8"),
        places_(matrix.rows) {
    for (int32_t row = 0; row < matrix.rows; ++row) places_[row_order.empty() ? row : row_order[row]] = row;
  }

  void write_codes(uint8_t* codes) const {
    const int64_t bands = (matrix_.words_of(matrix_.columns) + kBandWords - 1) / kBandWords;
    if (scheme_.is_column_major()) {
      share_out(threads_, bands, 1, [&](int64_t begin, int64_t end) {
        std::vector<uint32_t> words;
        for (int64_t band = begin; band < end; ++band) {
          scheme_.layout == model::Layout::kAwq ? copy_awq_band(band, words, codes)
                                                : copy_gptq_band(band, words, codes);
        }
      });
    }
    const int64_t batch = std::max<int64_t>(kBatchBytes / row_bytes_, 1);
    share_out(threads_, matrix_.rows, batch, [&](int64_t begin, int64_t end) {
      std::vector<uint8_t> buffer;
      for (int64_t first = begin; first < end; first += batch) {
        const int64_t count = std::min(batch, end - first);
        if (!scheme_.is_column_major()) copy_rows(first, count, buffer, codes);
        for (int64_t row = first; row < first + count; ++row) finish_row(codes + places_[row] * row_bytes_, buffer);
      }
    });
  }

  void write_scales(uint32_t* words) const {
    const std::vector<uint32_t> scales = read_scales();
    const std::vector<uint32_t> zero_points = read_zero_points();
    const int64_t groups = matrix_.groups();
    const int64_t groups_in_block = scheme_.block_columns / matrix_.group_size();
    share_out(threads_, matrix_.rows, std::max<int64_t>(kBatchBytes / kWordBytes / groups, 1),
              [&](int64_t begin, int64_t end) {
                for (int64_t row = begin; row < end; ++row) {
                  const int64_t row_block = row / scheme_.block_rows;
                  for (int64_t block = 0; block < blocks_; ++block) {
                    uint32_t word =
                        scales[scheme_.is_column_major() ? block * matrix_.rows + row : row_block * blocks_ + block];
                    if (scheme_.has_zero_points) word = (word & ~mask_) | zero_point(zero_points, row_block, block);
                    const int64_t first = block * groups_in_block;
                    std::fill_n(words + places_[row] * groups + first, std::min(groups_in_block, groups - first), word);
                  }
                }
              });
  }

 private:
  // Rows [first, first + count) of the file's codes, as far as there are any, and then zeros.
  template <class Element>
  void read_rows(int64_t first, int64_t count, std::vector<Element>& to) const {
    const model::StoredTensor& stored = *matrix_.codes;
    const uint64_t stride = stored.bytes / stored.shape[0];
    to.assign(count * stride / sizeof(Element), 0);
    stored.file->read(stored.offset + first * stride, std::min(count, stored.shape[0] - first) * stride, to.data());
  }

  void store_band(int64_t row, int64_t band, const std::array<uint32_t, kBandWords>& words, uint8_t* codes) const {
    const int64_t start = band * kBandWords * kWordBytes;
    std::memcpy(codes + places_[row] * row_bytes_ + start, words.data(),
                std::min(kBandWords * kWordBytes, row_bytes_ - start));
  }

  void copy_gptq_band(int64_t band, std::vector<uint32_t>& words, uint8_t* codes) const {
    read_rows(band * kBandWords, kBandWords, words);
    std::array<uint32_t, kBandWords> line{};
    for (int64_t row = 0; row < matrix_.rows; ++row) {
      for (int64_t word = 0; word < kBandWords; ++word) line[word] = words[word * matrix_.rows + row];
      store_band(row, band, line, codes);
    }
  }

  void copy_awq_band(int64_t band, std::vector<uint32_t>& words, uint8_t* codes) const {
    read_rows(band * kBandWords * 8, kBandWords * 8, words);
    const int64_t stride = matrix_.words_of(matrix_.rows);
    std::array<std::array<uint32_t, kBandWords>, 8> lines{};
    for (int64_t octet = 0; octet < stride; ++octet) {
      for (int64_t word = 0; word < kBandWords; ++word) {
        std::array<uint32_t, 8> square{};
        for (int64_t input = 0; input < 8; ++input) square[input] = words[(word * 8 + input) * stride + octet];
        transpose_nibbles(square);
        for (int nibble = 0; nibble < 8; ++nibble) lines[kAwqOutputs[nibble]][word] = square[nibble];
      }
      for (int64_t row = octet * 8; row < std::min(octet * 8 + 8, matrix_.rows); ++row) {
        store_band(row, band, lines[row % 8], codes);
      }
    }
  }

  void copy_rows(int64_t first, int64_t count, std::vector<uint8_t>& bytes, uint8_t* codes) const {
    read_rows(first, count, bytes);
    const int64_t stride = std::ssize(bytes) / count;
    for (int64_t row = 0; row < count; ++row) {
      std::memcpy(codes + places_[first + row] * row_bytes_, &bytes[row * stride], row_bytes_);
    }
  }

  void finish_row(uint8_t* row, std::vector<uint8_t>& buffer) const {
    const std::span<uint8_t> bytes(row, row_bytes_);
    if (scheme_.is_fp8) {
      uint8_t largest = 0;
      for (const uint8_t code : bytes) largest = std::max<uint8_t>(largest, code & 0x7f);
      if (largest == 0x7f) matrix_.codes->refuse("holds NaN");
    } else if (scheme_.layout != model::Layout::kBytes) {
      const uint8_t top_bits = scheme_.bits == 4 ? 0x88 : 0x80;
      for (uint8_t& byte : bytes) byte ^= top_bits;
    }
    if (!matrix_.input_order.empty()) sort_columns(bytes, buffer);
    if (matrix_.columns * scheme_.bits % 8 != 0) bytes.back() &= 0xf;
  }

  void sort_columns(std::span<uint8_t> row, std::vector<uint8_t>& given) const {
    const std::span<const int32_t> order = matrix_.input_order;
    if (scheme_.bits == 8) {
      given.assign(row.begin(), row.end());
      std::ranges::transform(order, row.begin(), [from = given.data()](int32_t input) { return from[input]; });
      return;
    }
    given.resize(2 * row.size());
    uint8_t* from = given.data();
    for (size_t byte = 0; byte < row.size(); ++byte) {
      from[2 * byte] = row[byte] & 0xf;
      from[2 * byte + 1] = row[byte] >> 4;
    }
    for (size_t byte = 0; byte < order.size() / 2; ++byte) {
      row[byte] = static_cast<uint8_t>(from[order[2 * byte]] | from[order[2 * byte + 1]] << 4);
    }
    if (order.size() % 2 != 0) row.back() = from[order.back()];
  }

  // The bits of float32s.
  std::vector<uint32_t> read_scales() const {
    const model::StoredTensor& stored = *matrix_.scales;
    std::vector<uint32_t> scales(matrix_.row_blocks() * blocks_);
    if (!model::cast(stored.values<std::byte>().data(), *stored.float_type(),
                     reinterpret_cast<std::byte*>(scales.data()), Type::kFloat32, std::ssize(scales))) {
      stored.refuse("holds NaN or infinity");
    }
    return scales;
  }

  // Packed words; or for int8, a word each, which is unsigned like the packed ones.
  std::vector<uint32_t> read_zero_points() const {
    if (!scheme_.has_zero_points) return {};
    const model::StoredTensor& stored = *matrix_.zero_points;
    std::vector<uint32_t> words;
    if (has_unpacked_zero_points_) {
      for (const int8_t code : stored.values<int8_t>()) {
        words.push_back(static_cast<uint32_t>(code + (1 << (scheme_.bits - 1))));
        if (words.back() > mask_) stored.refuse("holds " + std::to_string(code) + ", which is not a 4-bit integer");
      }
      return words;
    }
    words = stored.values<uint32_t>();
    if (scheme_.zero_offset == model::ZeroOffset::kByWord) {
      for (uint32_t& word : words) word += ~0U / mask_;
    }
    return words;
  }

  // Two's complement, in the low bits.
  uint32_t zero_point(const std::vector<uint32_t>& words, int64_t row, int64_t block) const {
    uint32_t code = 0;
    if (has_unpacked_zero_points_) {
      code = words[row * blocks_ + block];
    } else {
      const int64_t bit = row * scheme_.bits;
      const int64_t word =
          scheme_.is_column_major() ? block * matrix_.words_of(matrix_.rows) + bit / 32 : bit / 32 * blocks_ + block;
      code = words[word] >> (scheme_.layout == model::Layout::kAwq ? 4 * kAwqNibbles[row % 8] : bit % 32);
    }
    if (scheme_.zero_offset == model::ZeroOffset::kByCode) ++code;
    return (code ^ 1U << (scheme_.bits - 1)) & mask_;
  }

  const model::PackedMatrix& matrix_;
  const model::Scheme& scheme_;
  const runtime::Threads& threads_;
  int64_t row_bytes_;
  int64_t blocks_;  // in a row
  uint32_t mask_;
  bool has_unpacked_zero_points_;
  std::vector<int64_t> places_;  // where each of the checkpoint's rows goes
};

}  // namespace

void repack(const model::PackedMatrix& matrix, std::span<const int32_t> row_order, const runtime::Threads& threads,
            std::byte* codes, std::byte* scales) try {
  const Repacker repacker(matrix, row_order, threads);
  repacker.write_codes(reinterpret_cast<uint8_t*>(codes));
  repacker.write_scales(reinterpret_cast<uint32_t*>(scales));
} catch (const Error& error) {
  runtime::refuse(error.what());
}

}  // namespace opsmith::engine
