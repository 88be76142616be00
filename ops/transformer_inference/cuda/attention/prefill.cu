// Attention for prompts, in two kernels. The first appends the new keys and values to the KV cache. The second is flash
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

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// `lanes` lanes take one key head of one token.
__global__ void __launch_bounds__(kThreads)
    append_kv(const __grid_constant__ Attention job, const __grid_constant__ Batch batch, int lanes) {
  let_next_kernel_start();
  const int64_t wanted = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  const int64_t item = min(wanted, (job.tokens - batch.decodes) * job.heads.keys - 1);
  const auto token = static_cast<int>(batch.decodes + item / job.heads.keys);
  const int64_t key_head = item % job.heads.keys;
  const QueryPlace query = QueryPlace::of(batch, token);
  const Floats cached = batch.cache.data + batch.key_offset(job.layer, query.sequence, key_head, query.position);
  const SlicePlace place(static_cast<int>(job.heads.size), lanes, threadIdx.x);
  const HeadTransform transform(job, token, place);
  wait_for_earlier_kernels();
  const HeadSlice value = place.load(job.key_of(token, key_head) + job.heads.key_width());
  HeadSlice key = place.load(job.key_of(token, key_head));
  transform.apply(key, HeadTransform::Of::kKey);
  if (wanted != item) return;
  place.store(cached, key);
  place.store(cached + batch.cache.value_offset, value);
}

// A block's shared memory, which fits a T4's 64 KB, and twice the 100 KB of a gaming card. Heads are padded with zeros
// to Size.
template <class Operand, int Size>
struct FlashTiles {
  static constexpr int kWarpRows = 2048 / Size;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kKeys = 8192 / Size / sizeof(Operand);
  static constexpr int kStages = sizeof(Operand) == 2 ? 2 : 1;

  struct Stage {
    SharedTile<Operand, kKeys, Size> keys;
    SharedTile<Operand, kKeys, Size> values;
  };

  SharedTile<Operand, kRows, Size> queries;
  Stage stages[kStages];
};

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
    first_query_ = static_cast<int>(first_row / group_);
    first_member_ = static_cast<int>(first_row % group_);
  }

  // Rows past the last repeat it.
  __device__ __forceinline__ Row operator[](int row) const {
    const unsigned member = first_member_ + min(row, rows - 1);
    return {first_query_ + static_cast<int>(member / group_), key_head * group_ + static_cast<int>(member % group_)};
  }
  __device__ __forceinline__ int position(int row) const { return past + (*this)[row].query; }

  int sequence;
  int key_head;
  int first_token;  // of the sequence
  int past;
  int rows;

 private:
  int group_;
  int first_query_;
  int first_member_;
};

// With the norm, RoPE and the scale, which includes log2(e) for the softmax's powers of two.
template <class Operand, int Rows, int Size>
__device__ __forceinline__ void load_queries(SharedTile<Operand, Rows, Size>& to, const Attention& job,
                                             const RowTile& tile) {
  constexpr int kLanes = Size / kLaneElements;
  constexpr int kRowsAtOnce = kThreads / kLanes;
  constexpr int kInFlight = 4;
  const SlicePlace place(static_cast<int>(job.heads.size), kLanes, threadIdx.x);
  const float scale = place.is_spare ? 0.0F : job.scoring.scale * kLog2E;
#pragma unroll 1
  for (int first = threadIdx.x / kLanes; first < Rows; first += kInFlight * kRowsAtOnce) {
    HeadSlice slices[kInFlight];
    const auto start = [&](int index) {
      const RowTile::Row row = tile[first + index * kRowsAtOnce];
      slices[index] = place.load(job.query_of(tile.first_token + row.query, row.head));
      return HeadTransform(job, tile.first_token + row.query, place);
    };
    const HeadTransform transforms[kInFlight] = {start(0), start(1), start(2), start(3)};
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) transforms[index].apply(slices[index], HeadTransform::Of::kQuery);
#pragma unroll
    for (int index = 0; index < 2 * kInFlight; ++index) {
      Quad quad = slices[index / 2].halves[index % 2];
      quad.multiply({scale, scale, scale, scale});
      // The spare lanes write the padding.
      const int column =
          place.is_spare ? threadIdx.x % kLanes * kLaneElements + index % 2 * 4 : place.offsets[index % 2];
      Packet<Operand, 4>::rounded(reinterpret_bits<Packet<float, 4>>(quad))
          .store(to.at(0, first + index / 2 * kRowsAtOnce, 0, column));
    }
  }
}

// The keys that any of a block's rows sees, a tile of `Keys` at a time. The cache's other slots may hold NaN, or belong
// to no page.
template <int Keys>
struct VisibleKeys {
  static constexpr int kPageRun = 16;

  CachedHead cached;
  Type type;
  int size;
  int begin;
  int end;
  int pages[Keys / kPageRun] = {};

  __device__ __forceinline__ void find_pages(int first) {
#pragma unroll
    for (int run = 0; run < Keys / kPageRun; ++run) {
      const int start = first + run * kPageRun;
      pages[run] = cached.page(start, start + kPageRun > begin && start < end);
    }
  }

  // Starts to load the tile whose pages were found last, with zeros for the keys that are not visible, and finds the
  // next one's.
  template <class Operand, int Size>
  __device__ __forceinline__ void load(SharedTile<Operand, Keys, Size>& keys, SharedTile<Operand, Keys, Size>& values,
                                       int first) {
    constexpr int kVectors = Size / kPerVector<Operand>;
    constexpr int kRowsAtOnce = kThreads / kVectors;
    const unsigned thread = opaque(static_cast<int>(threadIdx.x));
    const int own_row = thread / kVectors;
    const int column = thread % kVectors * kPerVector<Operand>;
    const auto copy = [&](Operand* to, char* from, bool valid) {
      if (sizeof(Operand) == 2 || type == Type::kFloat32) {
        copy_async(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from + column * sizeof(Operand)),
                   valid);
      } else {
        store_quad<true>({to}, 0, 4, load_quad<true>({from, type}, column, valid ? 4 : 0));
      }
    };
#pragma unroll
    for (int row = 0; row < Keys; row += kRowsAtOnce) {
      const int key = first + row + own_row;
      const bool valid = key >= begin && key < end && column < size;
      char* from = cached.key_in(pages[row / kPageRun], key);
      copy(keys.at(row & ~7, own_row + (row & 7), 0, column), from, valid);
      copy(values.at(row & ~7, own_row + (row & 7), 0, column), from + cached.value_offset(), valid);
    }
    find_pages(first + Keys);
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

// Neighbouring lanes swap pairs, so that each stores four elements at once.
template <int Rows, int Size>
__device__ __forceinline__ void store_rows(const Fragment<Rows, Size>& sums, const float (&totals)[Rows / 8],
                                           const Attention& job, const RowTile& tile, int first_row) {
  const bool is_odd = lane_index() % 2 == 1;
#pragma unroll
  for (int i = 0; i < sums.kRows; ++i) {
    const RowTile::Row row = tile[first_row + sums.row(i)];
    const Floats out =
        job.out + (int64_t{tile.first_token + row.query} * job.heads.queries + row.head) * job.heads.size;
    const float scale = weighted_mean(1, totals[i]);
#pragma unroll
    for (int j = 0; j < sums.kColumns; j += 4) {
      const float* own = sums.at[i] + j;
      const float first = __shfl_xor_sync(kAllLanes, is_odd ? own[0] : own[2], 1);
      const float second = __shfl_xor_sync(kAllLanes, is_odd ? own[1] : own[3], 1);
      Quad quad = is_odd ? Quad{first, second, own[2], own[3]} : Quad{own[0], own[1], first, second};
      quad.multiply({scale, scale, scale, scale});
      const int column = is_odd ? sums.column(j + 2) - 2 : sums.column(j);
      if (first_row + sums.row(i) < tile.rows && column < job.heads.size) store_quad<true>(out, column, 4, quad);
    }
  }
}

template <class Operand, int Size>
__global__ void __launch_bounds__(kThreads, 2)
    flash_attention(const __grid_constant__ Attention job, const __grid_constant__ Batch batch) {
  using Tiles = FlashTiles<Operand, Size>;
  using Scores = Fragment<Tiles::kWarpRows, Tiles::kKeys>;
  extern __shared__ __align__(1024) char flash_room[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(flash_room);
  let_next_kernel_start();
  const RowTile tile(job.heads, batch, Tiles::kRows);
  if (tile.rows <= 0) return wait_for_earlier_kernels();

  const auto begin_of = [&](int position) { return batch.first_visible(position, job.scoring.window); };
  VisibleKeys<Tiles::kKeys> visible{{batch, job.layer, tile.sequence, tile.key_head},
                                    batch.cache.data.type,
                                    static_cast<int>(job.heads.size),
                                    begin_of(tile.position(0)),
                                    batch.end_of_visible(tile.position(Tiles::kRows - 1))};
  const auto stage_of = [&](int first) -> auto& {
    return tiles.stages[static_cast<unsigned>(first) / Tiles::kKeys % Tiles::kStages];
  };
  const auto load = [&](int first) {
    if (first < visible.end) visible.load(stage_of(first).keys, stage_of(first).values, first);
  };
  int first_key = visible.begin & -Tiles::kKeys;
  visible.find_pages(first_key);
  wait_for_earlier_kernels();
  load(first_key);
  load_queries(tiles.queries, job, tile);
  __syncthreads();

  const int first_row = warp_index() * Tiles::kWarpRows;
  const int first_position = tile.position(first_row);
  const int last_position = tile.position(first_row + Tiles::kWarpRows - 1);
  LeftOperand<Operand, Tiles::kWarpRows, Size> queries;
  queries.load(tiles.queries, first_row);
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
        int positions[Scores::kRows];
#pragma unroll
        for (int i = 0; i < Scores::kRows; ++i) positions[i] = tile.position(opaque(first_row) + Scores::row(i));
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

  float totals[Scores::kRows];
#pragma unroll
  for (int i = 0; i < Scores::kRows; ++i) totals[i] = softmax.total(i);
  store_rows(sums, totals, job, tile, first_row);
}

template <class Operand, int Size>
void launch_flash(const Launcher& launcher, const Attention& job, const Batch& batch) {
  using Tiles = FlashTiles<Operand, Size>;
  static_assert(sizeof(Tiles) <= 64 * 1024);
  const int64_t tiles = RowTile::tiles_before(job.tokens - batch.decodes, batch.sequences - batch.decodes,
                                              job.heads.group(), Tiles::kRows);
  launcher.overlapped(flash_attention<Operand, Size>,
                      {static_cast<unsigned>(tiles * job.heads.keys), kThreads, sizeof(Tiles)}, job, batch);
}

}  // namespace

void launch_kv_append(const Launcher& launcher, const Attention& job, const Batch& batch) {
  const int lanes = lanes_for(job.heads);
  const int64_t threads = (job.tokens - batch.decodes) * job.heads.keys * lanes;
  launcher.overlapped(append_kv, {static_cast<unsigned>(ceil_div<int64_t>(threads, kThreads)), kThreads}, job, batch,
                      lanes);
}

void launch_flash_attention(const Launcher& launcher, const Attention& job, const Batch& batch, Type operand_type) {
  with_element(operand_type, [&](auto operand) {
    using Operand = decltype(operand);
    (padded_head(job.heads.size) == 64 ? launch_flash<Operand, 64> : launch_flash<Operand, kMaxMmaHead>)(launcher, job,
                                                                                                         batch);
  });
}

}  // namespace opsmith::inference
