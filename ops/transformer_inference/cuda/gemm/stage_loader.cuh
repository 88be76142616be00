// How the portable kernel's 256 threads bring one k-tile after another into shared memory. A stage is
//
//     | panel 0 | panel 1 | inputs | their remainders, if any | the groups' words, with codes |
//
// With cp.async, start() and finish() are called together. On sm_75, start() loads into registers, and finish() stores
// them once the stage is free.
#pragma once

#include "cuda/gemm/problem.cuh"
#include "cuda/gemm/weights.cuh"

namespace opsmith::inference::gemm::portable {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
#if __CUDA_ARCH__ >= 800
inline constexpr bool kHasAsyncCopy = true;
#else
inline constexpr bool kHasAsyncCopy = false;
#endif

// A thread's share of some lines of a matrix: the same 16 bytes of up to `Rounds` lines. What lies outside the matrix
// becomes zero.
template <int Rounds>
class LineCopy {
 public:
  struct Lines {
    const char* corner;  // of the first k-tile
    int64_t pitch;
    int lines_left;  // in the matrix, from the corner on
    int64_t bytes_left;
    int count;  // of a k-tile
    int bytes;  // up to 128
  };

  __device__ __forceinline__ LineCopy(const Lines& lines, unsigned thread, int threads, int offset) {
    const int shift = 32 - __clz(lines.bytes / 16 - 1);
    const int byte = (thread & (1 << shift) - 1) * 16;
    const int line = thread >> shift;
    step_ = threads >> shift;
    rounds_ = byte < lines.bytes ? ceil_div(lines.count, step_) : 0;
    from_ = lines.corner + line * lines.pitch + byte;
    from_step_ = step_ * lines.pitch;
    to_ = offset + swizzled(line, byte, lines.bytes);
    to_step_ = step_ * lines.bytes;
    lines_left_ = lines.lines_left - line;
    vectors_left_ = static_cast<int>((lines.bytes_left - byte) >> 4);
  }

  __device__ __forceinline__ void start([[maybe_unused]] char* stage) {
    for_each_round(0, 0, [&](int round, const char* from, bool valid) {
#if __CUDA_ARCH__ >= 800
      // Codes come in short lines, and memory is slow to give less than a cache line.
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(target(stage, round))),
                   "l"(from), "r"(valid ? 16 : 0)
                   : "memory");
#else
      held_[round] = load_streaming<uint4>(valid, from);
#endif
    });
  }

  __device__ __forceinline__ void finish([[maybe_unused]] char* stage) const {
    if constexpr (!kHasAsyncCopy)
      for_each_round(0, 0, [&](int round, const char*, bool) { *target(stage, round) = held_[round]; });
  }

  // Both steps at once, for what lies `bytes` further on, of which `vectors` are along the lines.
  __device__ __forceinline__ void copy_also(char* stage, int64_t bytes, int vectors) const {
    for_each_round(bytes, vectors, [&](int round, const char* from, bool valid) {
      copy_async(target(stage, round), reinterpret_cast<const uint4*>(from), valid);
    });
  }

  __device__ __forceinline__ void advance(int64_t bytes, int lines, int vectors) {
    from_ += bytes;
    lines_left_ -= lines;
    vectors_left_ -= vectors;
  }

 private:
  __device__ __forceinline__ uint4* target(char* stage, int round) const {
    return reinterpret_cast<uint4*>(stage + to_ + round * to_step_);
  }

  template <class Body>
  __device__ __forceinline__ void for_each_round(int64_t bytes, int vectors, Body body) const {
    const int lines_left = vectors < vectors_left_ ? lines_left_ : 0;
    const char* from = from_ + bytes;
#pragma unroll
    for (int round = 0; round < Rounds; ++round, from += from_step_) {
      if (round < rounds_) body(round, from, round * step_ < lines_left);
    }
  }

  const char* from_;
  int64_t from_step_;
  int to_;
  int to_step_;
  int step_;  // in lines; a multiple of 8, so that the swizzle stays the same
  int rounds_;
  int lines_left_;
  int vectors_left_;
  uint4 held_[Rounds];
};

// Each half of the block loads a panel.
template <bool MayBeFloat32>
class WeightLoader {
 public:
  // Past the last k-tile it writes zeros.
  __device__ __forceinline__ WeightLoader(const Linear& linear, int bits, bool column_major, int first_row,
                                          const KRange& k_tiles, int words_offset)
      : bits_(bits),
        column_major_(column_major),
        pitch_(pitch_of(linear)),
        lines_(lines_of(linear, first_row, k_tiles), threadIdx.x % kPanelThreads, kPanelThreads,
               threadIdx.x / kPanelThreads * kPanelBytes / 16 * bits),
        words_offset_(words_offset + threadIdx.x * 4) {
    const int row =
        min(first_row + static_cast<int>(threadIdx.x % kPanelThreads / 2), static_cast<int>(linear.rows) - 1);
    words_ = reinterpret_cast<const uint32_t*>(linear.scales) + row * linear.groups();
    column_ = k_tiles.first * kTileColumns + threadIdx.x % 2 * 32;
    last_column_ = static_cast<int>(linear.columns) - 1;
    group_shift_ = linear.group_shift;
  }

  __device__ __forceinline__ void start(char* stage) {
    lines_.start(stage);
    if (bits_ >= 16) return;
    const uint32_t* from = words_ + (min(column_, last_column_) >> group_shift_);
    copy_async(kHasAsyncCopy ? word_in(stage) : &held_word_, from);
  }

  __device__ __forceinline__ void finish(char* stage) {
    lines_.finish(stage);
    if (!kHasAsyncCopy && bits_ < 16) *word_in(stage) = held_word_;
    if (MayBeFloat32 && bits_ == 32) lines_.copy_also(stage + kPanelBytes, kLineBytes, kLineBytes / 16);
    column_ += kTileColumns;
    lines_.advance(column_major_ ? kTileColumns * pitch_ : 8 * bits_, column_major_ ? kTileColumns : 0,
                   column_major_ ? 0 : bits_ / 2);
  }

 private:
  static constexpr int kPanelThreads = kThreads / 2;
  using Copy = LineCopy<kPanelBytes / 16 / kPanelThreads>;

  __device__ __forceinline__ int64_t pitch_of(const Linear& linear) const {
    return (column_major_ ? linear.rows : linear.columns) * bits_ >> 3;
  }

  __device__ __forceinline__ Copy::Lines lines_of(const Linear& linear, int row, const KRange& k_tiles) const {
    const int column = k_tiles.first * kTileColumns;
    const int columns_left = min(static_cast<int>(linear.columns) - column, k_tiles.count * kTileColumns);
    const int rows_left = static_cast<int>(linear.rows) - row;
    const auto bytes_of = [&](int elements) { return int64_t{elements} * bits_ >> 3; };
    return {
        linear.weight.as<char>() + (column_major_ ? column * pitch_ + bytes_of(row) : row * pitch_ + bytes_of(column)),
        pitch_,
        column_major_ ? columns_left : rows_left,
        bytes_of(column_major_ ? rows_left : columns_left),
        kPanelRows,
        min(8 * bits_, kLineBytes)};
  }

  __device__ __forceinline__ uint32_t* word_in(char* stage) const {
    return reinterpret_cast<uint32_t*>(stage + words_offset_);
  }

  int bits_;
  bool column_major_;
  int64_t pitch_;
  Copy lines_;
  int words_offset_;
  const uint32_t* words_;
  int column_;
  int last_column_;
  int group_shift_;
  uint32_t held_word_ = 0;
};

template <int MaxTokens, bool MayHaveRemainders>
class InputLoader {
 public:
  // Loads `tokens`, which may be more than the tile has.
  __device__ __forceinline__ InputLoader(const Problem& problem, const TileIndex& tile, int tokens,
                                         const KRange& k_tiles, int offset, int part_bytes)
      : problem_(problem),
        part_bytes_(part_bytes),
        lines_({problem.inputs.as<char>() + tile.first_token * pitch() + int64_t{k_tiles.first} * kLineBytes, pitch(),
                tile.tokens,
                2 * int64_t{min(problem.input_pitch - k_tiles.first * kTileColumns, k_tiles.count * kTileColumns)},
                tokens, kLineBytes},
               threadIdx.x, kThreads, offset) {}

  __device__ __forceinline__ void start(char* stage) { lines_.start(stage); }

  __device__ __forceinline__ void finish(char* stage) {
    lines_.finish(stage);
    if (MayHaveRemainders && problem_.shape.input_parts == 2)
      lines_.copy_also(stage + part_bytes_, problem_.shape.tokens * pitch(), 0);
    lines_.advance(kLineBytes, 0, kLineBytes / 16);
  }

 private:
  __device__ __forceinline__ int64_t pitch() const { return 2 * int64_t{problem_.input_pitch}; }

  const Problem& problem_;
  int part_bytes_;
  LineCopy<MaxTokens * kLineBytes / 16 / kThreads> lines_;
};

}  // namespace opsmith::inference::gemm::portable
