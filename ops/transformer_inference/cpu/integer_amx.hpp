// The integer GEMM's microkernel on AMX. For kernels.cpp only.
//
// One instruction makes a block's sums for 16 rows and 16 tokens, and the vector unit takes longer to scale them. So
// blocks pass through a pipeline, and take two sets of tiles in turn: while one is multiplied, the sums of the one
// before are stored, and those before that are scaled and added to C, which stays in vector registers.
#pragma once

#include "cpu/amx.hpp"
#include "cpu/integer_gemm.hpp"

#ifdef OPSMITH_HAS_AMX

namespace opsmith::OPSMITH_ISA {

class IntegerAmxUnit : public IntegerStrip<VnniDots, 16> {
 public:
  static constexpr int64_t kStepWords = kLineWords;

  IntegerAmxUnit(const Linear& linear, float* memory) : IntegerStrip(linear, memory), tiles_(block_words()) {}

  template <int Groups>
  void multiply(const MicroTile& tile, Prefetcher& upcoming) const {
    for (int group = 0; group < Groups; ++group) {
      Operands blocks[2 * kChunkBlocks];
      int64_t count = 0;
      const auto list = [&](const Operands& block) { blocks[count++] = block; };
      for_blocks(tile.b + group * tile.b_stride, list);
      for_refinements(tile.b + group * tile.b_stride, list);
      multiply_blocks(blocks, count, tile.c + group * tile.c_stride, tile.accumulates, upcoming);
    }
  }

 private:
  using Operands = BlockOperands<kStripRows>;

  template <int Set>
  OPSMITH_INLINE static void start(const Operands& block) {
    Tiles::zero<Set>();
    Tiles::load<4 + Set>(block.weights());
    Tiles::stream<6 + Set>(block.inputs + kCodesAt);
    Tiles::add_byte_products<Set, 4 + Set, 6 + Set>();
  }

  OPSMITH_OUT_OF_LINE static void multiply_blocks(const Operands* blocks, int64_t count, float* c, bool accumulates,
                                                  Prefetcher& upcoming) {
    alignas(kCacheLine) float stored[2][Tiles::kWords];
    Vector sums[kStripRows];
    OPSMITH_UNROLL_TILE
    for (int64_t row = 0; row < kStripRows; ++row) sums[row] = accumulates ? load(c + row * kLanes) : splat(0);
    for (int64_t index = 0; index < count + 2; ++index) {
      if (index < count) index % 2 == 0 ? start<0>(blocks[index]) : start<1>(blocks[index]);
      if (index >= 2) {
        const Operands block = blocks[index - 2];
        const Vector input_sums = load(block.inputs + kSumsAt);
        const Vector input_scales = load(block.inputs + kScalesAt);
        OPSMITH_UNROLL_TILE
        for (int64_t row = 0; row < kStripRows; ++row) {
          const Words products = native::load_words(stored[index % 2] + row * kLanes);
          sums[row] = block.add_to(sums[row], products, row, input_sums, input_scales);
        }
      }
      if (index >= 1 && index <= count) index % 2 == 1 ? Tiles::store<0>(stored[0]) : Tiles::store<1>(stored[1]);
      upcoming.step();
    }
    OPSMITH_UNROLL_TILE
    for (int64_t row = 0; row < kStripRows; ++row) store(c + row * kLanes, sums[row]);
  }

  Tiles tiles_;
};

}  // namespace opsmith::OPSMITH_ISA

#endif
