// gemm.hpp's operands and microkernel for int4 or int8 weights and quantized inputs. For kernels.cpp only.
//
// As in microkernel.hpp, a strip's words are broadcast and each lane has a token, but a word is four bytes of
// neighbouring columns. The sums of a block of inputs are exact integers, and only they are scaled:
//
//     C[row][token] += (sum of (code + offset) * input + correction[row] * input_sum[token]) * scale[token] *
//     scale[row]
//
// where correction = -offset - zero point. A unit that takes only nibbles gets int8 weights as two planes of them.
#pragma once

#include <bit>

#include "cpu/input_blocks.hpp"

#ifdef OPSMITH_HAS_LANES

namespace opsmith::OPSMITH_ISA {

using inference::kChunkWords;
using inference::PackedInputs;

inline constexpr int64_t kChunkBlocks = kChunkWords * 4 / kRun;  // at most

// A group of tokens has for each chunk: a vector whose first word has a bit for each block that one of its tokens
// refines; the blocks; and those refinements, with zeros for the other tokens. A block is these vectors, then its
// codes.
inline constexpr int64_t kScalesAt = 0;
inline constexpr int64_t kSumsAt = kLanes;
inline constexpr int64_t kStartAt = 2 * kLanes;
inline constexpr int64_t kCodesAt = 3 * kLanes;

OPSMITH_INLINE int64_t block_size(int64_t block_words) { return kCodesAt + block_words * kLanes; }

inline int64_t integer_group_words(const Linear& linear, int64_t columns) {
  const int64_t block_columns = inference::block_columns_of(linear);
  return kLanes + 2 * columns / block_columns * block_size(block_columns / 4);
}

// `codes` has a line for each token.
template <class Dots>
void store_block(const float* codes, const float* scales, int64_t block_words, float* block) {
  alignas(kCacheLine) float by_word[kLineWords * kLanes];
  for (int64_t word = 0; word < block_words; word += kLanes)
    transpose(codes + word, kLineWords, by_word + word * kLanes, kLanes);
  Words sums = native::splat_word(0);
  for (int64_t word = 0; word < block_words; ++word) {
    const Words inputs = native::load_words(by_word + word * kLanes);
    native::store_words(block + kCodesAt + word * kLanes, inputs);
    sums = Dots::add_products(splat_byte(1), inputs, sums);
  }
  store(block + kScalesAt, load(scales));
  store(block + kSumsAt, native::to_float(Dots::total(sums)));
  if constexpr (Dots::kCentre != 0) native::store_words(block + kStartAt, Dots::start(sums));
}

template <class Dots>
void pack_integer_inputs(const Linear& linear, const float* x, const PackedInputs& inputs, int64_t group,
                         int64_t chunk) {
  const int64_t block_columns = inference::block_columns_of(linear);
  const int64_t size = block_size(block_columns / 4);
  const int64_t columns = inputs.columns_in(chunk);
  const int64_t blocks = ceil_div(columns, block_columns);
  const int64_t tokens = smaller(kLanes, inputs.tokens - group * kLanes);
  x += group * kLanes * inputs.columns + chunk * inputs.chunk_columns;
  float* first = inputs.at(group, chunk) + kLanes;
  float* refinement = first + blocks * size;
  uint32_t refined = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    alignas(kCacheLine) float codes[2][kLanes * kLineWords] = {};
    float scales[2][kLanes] = {};
    const int64_t column = block * block_columns;
    for (int64_t token = 0; token < tokens; ++token) {
      const auto line = [&](int level) { return reinterpret_cast<uint8_t*>(codes[level] + token * kLineWords); };
      const RefinedBlock quantized =
          quantize_block(linear, x + token * inputs.columns + column, columns - column, line(0), line(1));
      scales[0][token] = quantized.first.scale;
      scales[1][token] = quantized.refinement.scale;
      if (quantized.refinement.scale != 0) refined |= 1U << block;
    }
    store_block<Dots>(codes[0], scales[0], block_columns / 4, first + block * size);
    if ((refined >> block & 1U) == 0) continue;
    store_block<Dots>(codes[1], scales[1], block_columns / 4, refinement);
    refinement += size;
  }
  memcpy(inputs.at(group, chunk), &refined, sizeof refined);
}

// A chunk of a strip's weights, as bytes.
template <int64_t Rows>
struct Plane {
  float words[kChunkWords / kLineWords][Rows][kLineWords];
  float scales[Rows][kChunkBlocks];  // by group, as are the corrections
  float corrections[Rows][kChunkBlocks];
};

// Where one block of inputs meets a plane.
template <int64_t Rows>
struct BlockOperands {
  const Plane<Rows>* plane;
  int64_t word;  // the first of the chunk's
  int64_t group;
  const float* inputs;

  OPSMITH_INLINE const float* weights() const { return plane->words[word / kLineWords][0] + word % kLineWords; }

  // Adds the block's integer sums of one row and one group of tokens to C.
  OPSMITH_INLINE Vector add_to(Vector c, Words sums, int64_t row, Vector input_sums, Vector input_scales) const {
    const Vector exact = multiply_add(splat(plane->corrections[row][group]), input_sums, native::to_float(sums));
    return multiply_add(times(exact, input_scales), splat(plane->scales[row][group]), c);
  }
};

// Packs a strip, and says which blocks a tile multiplies. Its memory is the task's.
template <class Dots, int64_t Rows>
class IntegerStrip {
 public:
  static constexpr int kWordColumns = 4;
  static constexpr int64_t kStripRows = Rows;
  static_assert(2 * sizeof(Plane<Rows>) <= inference::kPackedRows * kChunkWords * sizeof(float));

  IntegerStrip(const Linear& linear, float* memory)
      : linear_(linear),
        planes_(reinterpret_cast<Plane<Rows>*>(memory)),
        plane_count_(linear.coding == Coding::kInt8 && !Dots::kTakesBytes ? 2 : 1),
        block_words_(inference::block_columns_of(linear) / 4) {}

  // What fills a last block, or a strip of too few rows, meets zeros or gives sums that nobody reads.
  void pack(const WeightBlock& block) {
    blocks_ = ceil_div(block.columns, 4 * block_words_);
    for (int64_t index = 0; index < Rows; ++index) {
      const int64_t row = block.row + smaller(index, block.rows - 1);
      if (linear_.coding == Coding::kInt4) {
        pack_codes<Coding::kInt4>(block, row, index);
      } else {
        pack_codes<Coding::kInt8>(block, row, index);
      }
      pack_scales(block, row, index);
    }
  }

 protected:
  int64_t block_words() const { return block_words_; }

  // Calls body(operands) for a group's blocks, in order.
  template <class Body>
  OPSMITH_INLINE void for_blocks(const float* group, Body body) const {
    for (int64_t block = 0; block < blocks_; ++block)
      for_planes(block, group + kLanes + block * block_size(block_words_), body);
  }

  template <class Body>
  OPSMITH_INLINE void for_refinements(const float* group, Body body) const {
    const float* inputs = group + kLanes + blocks_ * block_size(block_words_);
    auto refined = static_cast<uint32_t>(word_at(reinterpret_cast<const uint8_t*>(group)));
    for (; refined != 0; refined &= refined - 1, inputs += block_size(block_words_))
      for_planes(std::countr_zero(refined), inputs, body);
  }

 private:
  template <class Body>
  OPSMITH_INLINE void for_planes(int64_t block, const float* inputs, Body& body) const {
    const int64_t word = block * block_words_;
    for (int plane = 0; plane < (Dots::kTakesBytes ? 1 : plane_count_); ++plane)
      body(BlockOperands<Rows>{planes_ + plane, word, word * 4 >> linear_.group_shift, inputs});
  }

  template <Coding Codes>
  void pack_codes(const WeightBlock& block, int64_t row, int64_t index) {
    constexpr int64_t kBytes = kLanes * 4 * bits_of(Codes) / 8;
    const uint8_t* matrix = linear_.weight.as<uint8_t>();
    const uint8_t* end = matrix + linear_.rows * linear_.row_bytes();
    const uint8_t* from = matrix + row * linear_.row_bytes() + block.column * bits_of(Codes) / 8;
    Plane<Rows>* planes = planes_;
    const auto words = static_cast<uint64_t>(ceil_div<int64_t>(block.columns, 4));
    for (uint64_t word = 0; word < words; word += kLanes, from += kBytes) {
      const auto put = [&](int plane, Words bytes) {
        native::store_words(planes[plane].words[word / kLineWords][index] + word % kLineWords, bytes);
      };
      uint8_t spare[kBytes];
      const uint8_t* codes = readable(from, end, spare);
      if constexpr (Codes == Coding::kInt4) {
        const Words pairs = widen_bytes(codes);
        put(0, low_nibbles(unsigned_nibbles(native::bit_or(pairs, native::shift_left(pairs, 4)))));
      } else if constexpr (Dots::kTakesBytes) {
        put(0, Dots::kByteOffset == 0 ? native::load_words(codes) : unsigned_bytes(native::load_words(codes)));
      } else {
        const Words bytes = unsigned_bytes(native::load_words(codes));
        put(0, low_nibbles(bytes));
        put(1, high_nibbles(bytes));
      }
    }
  }

  // In two planes, an int8 code is (low nibble - 8) + 16 (high nibble - 8) + 8.
  void pack_scales(const WeightBlock& block, int64_t row, int64_t index) {
    const int32_t offset = (linear_.coding == Coding::kInt4 ? 8 : Dots::kByteOffset) - Dots::kCentre;
    const GroupWords words(linear_);
    const float* from = linear_.scales + row * linear_.groups() + (block.column >> linear_.group_shift);
    const int64_t groups = (block.columns + linear_.group_columns() - 1) >> linear_.group_shift;
    for (int64_t group = 0; group < groups; group += kLanes) {
      const Words some = load_first(from + group, groups - group);
      store(planes_[0].scales[index] + group, words.scales(some));
      store(planes_[0].corrections[index] + group, words.corrections(some, offset));
      if (plane_count_ == 1) continue;
      store(planes_[1].scales[index] + group, times(words.scales(some), splat(16)));
      store(planes_[1].corrections[index] + group, splat(0));
    }
  }

  const Linear& linear_;
  Plane<Rows>* planes_;
  int plane_count_;
  int64_t block_words_;
  int64_t blocks_ = 0;
};

// The microkernel on vector registers.
template <class Dots>
class IntegerUnit : public IntegerStrip<Dots, kRegisterRows> {
 public:
  static constexpr int64_t kStepWords = kLineWords;

  using IntegerStrip<Dots, kRegisterRows>::IntegerStrip;

  template <int Groups>
  void multiply(const MicroTile& tile, Prefetcher& upcoming) const {
    for (int group = 0; !tile.accumulates && group < Groups; ++group)
      memset(tile.c + group * tile.c_stride, 0, kRegisterRows * sizeof(Vector));
    this->for_blocks(tile.b, [&](const Operands& block) {
      upcoming.step();
      multiply_block<Groups>(block, this->block_words(), tile, tile.c);
    });
    for (int group = 0; group < Groups; ++group) {
      this->for_refinements(tile.b + group * tile.b_stride, [&](const Operands& block) {
        multiply_block<1>(block, this->block_words(), tile, tile.c + group * tile.c_stride);
      });
    }
  }

 private:
  using Operands = BlockOperands<kRegisterRows>;

  template <int Groups>
  OPSMITH_OUT_OF_LINE static void multiply_block(const Operands& operands, int64_t words, const MicroTile& tile,
                                                 float* c) {
    const Operands block = operands;
    const int64_t b_stride = tile.b_stride;
    const int64_t c_stride = tile.c_stride;
    Words sums[kRegisterRows][Groups];
    OPSMITH_UNROLL_TILE
    for (auto& of_row : sums) {
      for (int group = 0; group < Groups; ++group) {
        of_row[group] =
            Dots::kCentre == 0 ? native::splat_word(0) : native::load_words(block.inputs + group * b_stride + kStartAt);
      }
    }
    const float* b = block.inputs + kCodesAt;
    const float* a = block.weights();
    const float* end = a + words;
    do {
      add_outer_product<Groups>(sums, a, b, b_stride);
      add_outer_product<Groups>(sums, a + 1, b + kLanes, b_stride);
      a += 2;
      b += 2 * kLanes;
    } while (a < end);
    OPSMITH_UNROLL_TILE
    for (int group = 0; group < Groups; ++group) {
      const Vector input_sums = load(block.inputs + group * b_stride + kSumsAt);
      const Vector input_scales = load(block.inputs + group * b_stride + kScalesAt);
      OPSMITH_UNROLL_TILE
      for (int64_t row = 0; row < kRegisterRows; ++row) {
        float* own = c + group * c_stride + row * kLanes;
        store(own, block.add_to(load(own), Dots::total(sums[row][group]), row, input_sums, input_scales));
      }
    }
  }

  template <int Groups>
  OPSMITH_INLINE static void add_outer_product(Words (&sums)[kRegisterRows][Groups], const float* a, const float* b,
                                               int64_t b_stride) {
    Words tokens[Groups];
    for (int group = 0; group < Groups; ++group) tokens[group] = native::load_words(b + group * b_stride);
    OPSMITH_UNROLL_TILE
    for (int64_t row = 0; row < kRegisterRows; ++row) {
      const Words weights = native::splat_word(word_at(reinterpret_cast<const uint8_t*>(a + row * kLineWords)));
      for (int group = 0; group < Groups; ++group)
        sums[row][group] = Dots::add_products(weights, tokens[group], sums[row][group]);
    }
  }
};

}  // namespace opsmith::OPSMITH_ISA

#endif
