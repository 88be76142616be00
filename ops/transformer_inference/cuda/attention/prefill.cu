// Attention for prompts, in two kernels. The first applies the heads' norms and RoPE, appends the new keys and values
// to the KV cache, and leaves the queries in their place, scaled and in the operands' type. The second is flash
// attention over the cache's pages: O = softmax(Q Kᵀ) V with an online softmax, so that no score reaches memory.
//
// A block takes one key head of one sequence, and a tile of rows. The rows are (token, query head of the GQA group)
// pairs, so a group reads its keys once:
//
//                     keys, a tile at a time ->
//   warp 0   t0 h0  | x x x x | x . . . |
//            t0 h1  | x x x x | x . . . |       Only tiles on the edge of causality or of the window are masked,
//   warp 1   t1 h0  | x x x x | x x . . |       and those beyond are skipped.
//            t1 h1  | x x x x | x x . . |
//
// 16-bit operands go to the tensor cores, while the next tile's keys and values load (cp.async) and the page table is
// read for the one after. Float32 operands use FMAs, and can be read from a cache of any type.
#include "common/online_softmax.cuh"
#include "cuda/attention/attention.cuh"
#include "cuda/attention/split_kv.cuh"

namespace opsmith::inference {
namespace {

constexpr int kAppendThreads = 128;
constexpr int kHeadsInFlight = 3;

// A block takes some of one token's heads, numbered keys first, then values, then queries. `lanes` lanes share a head.
__global__ void __launch_bounds__(kAppendThreads)
    append_kv(const __grid_constant__ Attention job, const __grid_constant__ Batch batch, int lanes, int heads,
              Type query_type) {
  using Of = HeadTransform::Of;
  let_next_kernel_start();
  const int token = batch.decodes + blockIdx.x;
  const auto key_heads = static_cast<int>(job.heads.keys);
  const QueryPlace query = QueryPlace::of(batch, token);
  const Floats cached = batch.cache.data + batch.key_offset(job.layer, query.sequence, 0, query.position);
  const SlicePlace place(job.heads, lanes, threadIdx.x);
  const HeadTransform transform(job, token, place);
  const auto head_of = [&](int index) -> int {
    return ((blockIdx.y * kHeadsInFlight + index) * kAppendThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  };
  const auto source = [&](int head) {
    return head < 2 * key_heads ? job.key_of(token, head) : job.query_of(token, head - 2 * key_heads);
  };
  wait_for_earlier_kernels();
  HeadSlice slices[kHeadsInFlight] = {};
#pragma unroll
  for (int index = 0; index < kHeadsInFlight; ++index) {
    if (head_of(index) < heads) slices[index] = place.load(source(head_of(index)));
  }
  // A 16-bit query overwrites other lanes' floats.
  __syncwarp();
#pragma unroll
  for (int index = 0; index < kHeadsInFlight; ++index) {
    const int head = head_of(index);
    const Of kind = head < key_heads ? Of::kKey : head < 2 * key_heads ? Of::kValue : Of::kQuery;
    transform.apply(slices[index], kind);
    // log2(e), for the softmax's powers of two.
    const float scale = kind == Of::kQuery ? job.scoring.scale * kLog2E : 1.0F;
    for (Quad& half : slices[index].halves) half.multiply({scale, scale, scale, scale});
    const int64_t offset = kind == Of::kKey ? head * batch.cache.head_stride
                                            : (head - key_heads) * batch.cache.head_stride + batch.cache.value_offset;
    if (head < heads)
      place.store(kind == Of::kQuery ? Floats{source(head), query_type} : cached + offset, slices[index]);
  }
}

// A block's shared memory, which fits a T4's 64 KB. Heads are padded with zeros to Size. Two blocks fill a
// multiprocessor's registers, and the more rows they have, the less they wait for the L2 cache.
template <class Operand, int Size>
struct FlashTiles {
  static constexpr int kWarps = sizeof(Operand) == 2 && Size == 64 ? 8 : 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpRows = 16;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kKeys = 8192 / Size / sizeof(Operand);
  static constexpr int kStages = sizeof(Operand) == 2 ? 2 : 1;

  struct Stage {
    SharedTile<Operand, kKeys, Size> keys;
    SharedTile<Operand, kKeys, Size> values;
  };

  SharedTile<Operand, kWarpRows, Size> rows[kWarps];  // the queries, and in the end the outputs
  Stage stages[kStages];
};

// A warp's queries, which stay in shared memory. It has LeftOperand's interface.
template <class Operand, int Size>
struct SharedQueries {
  using Tile = SharedTile<Operand, 16, Size>;
  const Tile* tile;

  __device__ __forceinline__ void load(const Tile& from, int /*first_row*/) { tile = &from; }

  __device__ __forceinline__ void times_transposed(Fragment<16, 16>& scores, const Tile& keys,
                                                   int /*first_row*/) const {
#pragma unroll
    for (int column = 0; column < Size; column += 16) {
      const uint4 left = load_down<false>(*tile, 0, column);
      const uint4 right = load_across<false>(keys, 0, column);
      scores.add_product<Operand>(0, 0, left, right.x, right.y);
      scores.add_product<Operand>(0, 2, left, right.z, right.w);
    }
  }
};

// Without cp.async the keys pass through registers, which leaves too few for the largest queries.
#if __CUDA_ARCH__ >= 800
constexpr int kMaxHeldQuery = kMaxVectorHead;
#else
constexpr int kMaxHeldQuery = kMaxMmaHead;
#endif

// A block's rows. The host does not know the sequences' sizes, so it counts one tile more for each than their tokens
// fill, and a block finds its sequence by bisection. Some blocks get no rows.
class RowTile {
 public:
  struct Row {
    int query;
    int head;
  };

  OPSMITH_INLINE static int64_t tiles_before(int64_t tokens, int sequences, int64_t group, int rows) {
    return tokens * group / rows + sequences;
  }

  __device__ __forceinline__ RowTile(const Heads& heads, const Batch& batch, int tile_rows)
      : group_(static_cast<int>(heads.queries) / static_cast<int>(heads.keys)) {
    const auto first_tile = [&](int of) {
      return tiles_before(batch.first_token(of) - batch.decodes, of - batch.decodes, group_, tile_rows);
    };
    // Later rows see more keys, so they start first.
    const unsigned index = gridDim.x - 1 - blockIdx.x;
    const unsigned tile = index / static_cast<unsigned>(heads.keys);
    key_head = index % static_cast<unsigned>(heads.keys);
    sequence = batch.decodes;
    for (int high = batch.sequences; high - sequence > 1;) {
      const int middle = (sequence + high) / 2;
      (first_tile(middle) <= tile ? sequence : high) = middle;
    }
    const int64_t first_row = (tile - first_tile(sequence)) * tile_rows;
    first_token = batch.first_token(sequence);
    past = batch.past(sequence);
    rows = static_cast<int>(min(int64_t{tile_rows}, int64_t{batch.queries(sequence)} * group_ - first_row));
    first_row_ = static_cast<unsigned>(first_row);
  }

  // Rows past the last repeat it.
  __device__ __forceinline__ Row operator[](int row) const {
    const unsigned member = first_row_ + min(row, rows - 1);
    return {static_cast<int>(member / group_), key_head * group_ + static_cast<int>(member % group_)};
  }
  __device__ __forceinline__ int position(int row) const { return past + (*this)[row].query; }

  int sequence;
  int key_head;
  int first_token;  // of the sequence
  int past;
  int rows;

 private:
  int group_;
  unsigned first_row_;
};

// Calls body(row, column, address) for each Count elements of a warp's 16 rows. Lane r has row r's address.
template <int Size, int Count, class Body>
__device__ __forceinline__ void for_each_piece(void* own_row, Body body) {
  constexpr int kPieces = Size / Count;
#pragma unroll 4
  for (int first = 0; first < 16 * kPieces; first += kWarpSize) {
    const int row = first / kPieces + lane_index() / kPieces;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* address = reinterpret_cast<void*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), row));
    body(row, (first % kPieces + lane_index() % kPieces) * Count, address);
  }
}

// The keys that any of a block's rows sees, a tile of `Keys` at a time. The cache's other slots may hold NaN, or belong
// to no page.
template <class Operand, int Size>
struct VisibleKeys {
  using Tiles = FlashTiles<Operand, Size>;
  static constexpr int kVectors = Size / kPerVector<Operand>;
  static constexpr int kRowsAtOnce = Tiles::kThreads / kVectors;

  CachedHead cached;
  Type type;
  int size;
  int begin;
  int end;
  int pages[Tiles::kKeys / kRowsAtOnce] = {};  // of the thread's keys

  __device__ __forceinline__ void find_pages(int first) {
#pragma unroll
    for (int row = 0; row < Tiles::kKeys; row += kRowsAtOnce) {
      const int key = first + row + threadIdx.x / kVectors;
      pages[row / kRowsAtOnce] = cached.page(key, key >= begin && key < end);
    }
  }

  // Starts to load the tile whose pages were found last, with zeros for the keys that are not visible, and finds the
  // next one's.
  __device__ __forceinline__ void load(typename Tiles::Stage& stage, int first) {
    const int own_row = threadIdx.x / kVectors;
    const int column = threadIdx.x % kVectors * kPerVector<Operand>;
    const auto copy = [&](Operand* to, char* from, bool valid) {
      if (sizeof(Operand) == 2 || type == Type::kFloat32) {
        copy_async(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from + column * sizeof(Operand)),
                   valid);
      } else {
        store_quad<true>({to}, 0, 4, load_quad<true>({from, type}, column, valid ? 4 : 0));
      }
    };
#pragma unroll
    for (int row = 0; row < Tiles::kKeys; row += kRowsAtOnce) {
      const int key = first + row + own_row;
      const bool valid = key >= begin && key < end && column < size;
      char* from = cached.key_in(pages[row / kRowsAtOnce], key);
      copy(stage.keys.at(row & ~7, own_row + (row & 7), 0, column), from, valid);
      copy(stage.values.at(row & ~7, own_row + (row & 7), 0, column), from + cached.value_offset(), valid);
    }
    find_pages(first + Tiles::kKeys);
  }
};

// Applies a dense batch's mask to a warp's scores of the keys from `first_key` on.
template <int Rows, int Keys>
__device__ __forceinline__ void apply_mask(Fragment<Rows, Keys>& scores, const Batch& batch, const RowTile& tile,
                                           int first_row, int first_key) {
  const Mask& mask = batch.mask;
  const auto key_at = [&](int column) { return min(first_key + column, batch.max_length - 1); };
  if (mask.causal()) {
    uint64_t hidden = 0;
#pragma unroll
    for (int first = 0; first < Keys; first += kWarpSize) {
      const float bias = mask.bias(mask.row(tile.sequence, 0, 0), key_at(first + lane_index()));
      hidden |= uint64_t{__ballot_sync(kAllLanes, bias != 0)} << first;
    }
    if (hidden == 0) return;
    hidden >>= scores.column(0);
    scores.for_each([&](float& score, int, int j) { score = hidden >> (j / 2 * 8 + j % 2) & 1 ? -INFINITY : score; });
    return;
  }
#pragma unroll
  for (int i = 0; i < scores.kRows; ++i) {
    const RowTile::Row row = tile[opaque(first_row) + scores.row(i)];
    const float* biases = static_cast<const float*>(mask.data) + mask.row(tile.sequence, row.head, row.query);
#pragma unroll
    for (int j = 0; j < scores.kColumns; ++j) {
      // The lowest float is a common stand-in for -inf. It must stay finite, as it does in torch.
      const float bias = biases[key_at(scores.column(j)) * mask.key_stride];
      scores.at[i][j] += bias < kLowestScore / 2 ? bias : bias * kLog2E;
    }
  }
}

template <class Operand, int Size>
__global__ void __launch_bounds__(FlashTiles<Operand, Size>::kThreads, 2)
    flash_attention(const __grid_constant__ Attention job, const __grid_constant__ Batch batch) {
  using Tiles = FlashTiles<Operand, Size>;
  using Scores = Fragment<Tiles::kWarpRows, Tiles::kKeys>;
  extern __shared__ __align__(1024) char flash_room[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(flash_room);
  let_next_kernel_start();
  const RowTile tile(job.heads, batch, Tiles::kRows);
  if (tile.rows <= 0) return wait_for_earlier_kernels();

  const auto begin_of = [&](int position) { return batch.first_visible(position, job.scoring.window); };
  VisibleKeys<Operand, Size> visible{{batch, job.layer, tile.sequence, tile.key_head},
                                     batch.cache.data.type,
                                     static_cast<int>(job.heads.size),
                                     begin_of(tile.position(0)),
                                     batch.end_of_visible(tile.position(Tiles::kRows - 1))};
  const auto stage_of = [&](int first) -> auto& {
    return tiles.stages[static_cast<unsigned>(first) / Tiles::kKeys % Tiles::kStages];
  };
  const auto load = [&](int first) {
    if (first < visible.end) visible.load(stage_of(first), first);
  };
  int first_key = visible.begin & -Tiles::kKeys;
  visible.find_pages(first_key);

  const int first_row = warp_index() * Tiles::kWarpRows;
  auto& own_tile = tiles.rows[warp_index()];
  const RowTile::Row own_row = tile[first_row + lane_index() % Tiles::kWarpRows];
  const int own_token = tile.first_token + own_row.query;
  const auto position_of = [&](int row) { return tile.past + __shfl_sync(kAllLanes, own_row.query, row); };
  const int first_position = position_of(0);
  const int last_position = position_of(Tiles::kWarpRows - 1);
  wait_for_earlier_kernels();
  for_each_piece<Size, kPerVector<Operand>>(
      job.query_of(own_token, own_row.head), [&](int row, int column, void* from) {
        copy_async(reinterpret_cast<uint4*>(own_tile.at(0, row, 0, column)),
                   reinterpret_cast<const uint4*>(static_cast<Operand*>(from) + column), column < visible.size);
      });
  load(first_key);
  wait_for_copies();
  __syncwarp();
  std::conditional_t<Size <= kMaxHeldQuery, LeftOperand<Operand, Tiles::kWarpRows, Size>, SharedQueries<Operand, Size>>
      queries;
  queries.load(own_tile, 0);
  OnlineSoftmax<Tiles::kWarpRows, Base::kTwo> softmax(sizeof(Operand) == 2, 1);
  Fragment<Tiles::kWarpRows, Size> sums;

  for (; first_key < visible.end; first_key += Tiles::kKeys) {
    const int end_key = first_key + Tiles::kKeys;
    const auto score = [&](const auto& start) {
      Scores scores = Scores::of(start);
      queries.times_transposed(scores, stage_of(first_key).keys, 0);
      if (batch.mask.data != nullptr) apply_mask(scores, batch, tile, first_row, first_key);
      if (first_key < begin_of(last_position) || end_key > batch.end_of_visible(first_position)) {
        const int own_key = first_key + Scores::column(0);
        const int positions[] = {position_of(Scores::row(0)), position_of(Scores::row(1))};
        scores.for_each([&](float& value, int i, int j) {
          const int offset = j / 2 * 8 + j % 2;
          if (offset < begin_of(positions[i]) - own_key || offset >= batch.end_of_visible(positions[i]) - own_key)
            value = -INFINITY;
        });
      }
      return scores;
    };
    wait_for_copies();
    __syncthreads();
    if constexpr (Tiles::kStages > 1) load(end_key);
    if (first_row < tile.rows && end_key > begin_of(first_position) && first_key < batch.end_of_visible(last_position))
      add_product(sums, softmax.weigh(score, sums), stage_of(first_key).values, 0);
    if constexpr (Tiles::kStages == 1) {
      __syncthreads();
      load(end_key);
    }
  }

  const float scales[] = {weighted_mean(1, softmax.total(0)), weighted_mean(1, softmax.total(1))};
  sums.for_each([&](float& sum, int i, int /*j*/) { sum *= scales[i]; });
  __syncwarp();
  sums.store(own_tile);
  __syncwarp();
  with_element(job.out.type, [&](auto element) {
    using Out = decltype(element);
    Out* own_out = job.out.as<Out>() + (own_token * job.heads.queries + own_row.head) * job.heads.size;
    for_each_piece<Size, 4>(own_out, [&](int row, int column, void* to) {
      const auto wide = reinterpret_bits<Packet<float, 4>>(load_quad<true>(own_tile.at(0, row, 0, column), 4));
      if (first_row + row < tile.rows && column < visible.size)
        Packet<Out, 4>::rounded(wide).store(static_cast<Out*>(to) + column);
    });
  });
}

template <class Operand, int Size>
void launch_flash(const Launcher& launcher, const Attention& job, const Batch& batch) {
  using Tiles = FlashTiles<Operand, Size>;
  static_assert(sizeof(Tiles) <= 64 * 1024);
  const int64_t tiles = RowTile::tiles_before(job.tokens - batch.decodes, batch.sequences - batch.decodes,
                                              job.heads.group(), Tiles::kRows);
  launcher.overlapped(flash_attention<Operand, Size>,
                      {static_cast<unsigned>(tiles * job.heads.keys), Tiles::kThreads, sizeof(Tiles), 1, kAllShared},
                      job, batch);
}

}  // namespace

void launch_kv_append(const Launcher& launcher, const Attention& job, const Batch& batch,
                      std::optional<Type> query_type) {
  const int lanes = lanes_for(job.heads);
  const auto heads = static_cast<int>(2 * job.heads.keys + (query_type ? job.heads.queries : 0));
  const dim3 blocks(static_cast<unsigned>(job.tokens - batch.decodes),
                    ceil_div(heads * lanes, kHeadsInFlight * kAppendThreads));
  launcher.overlapped(append_kv, {blocks, kAppendThreads, 0, 1, kAllShared}, job, batch, lanes, heads,
                      query_type.value_or(Type::kFloat32));
}

void launch_flash_attention(const Launcher& launcher, const Attention& job, const Batch& batch, Type operand_type) {
  with_element(operand_type, [&](auto operand) {
    using Operand = decltype(operand);
    const int size = padded_head(job.heads.size);
    const auto launch = size == 64            ? launch_flash<Operand, 64>
                        : size == kMaxMmaHead ? launch_flash<Operand, kMaxMmaHead>
                                              : launch_flash<Operand, max_flash_head(sizeof(Operand))>;
    launch(launcher, job, batch);
  });
}

}  // namespace opsmith::inference
