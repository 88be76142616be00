// FastGen's blocked KV cache is the engine's paged one with other strides. Its block tables come as addresses, and are
// copied into a page table on the device.
#include <bit>

#include "fastgen/arguments.hpp"
#include "fastgen/backend.hpp"
#include "fastgen/functions.hpp"

namespace opsmith::inference::fastgen {
namespace {

// What the host must know of some atoms to plan their attention: the items of `sizes`.
enum AtomSize : uint8_t { kTokens, kDecodes, kMaxQueries, kMaxLength, kAtomSizes };

// [blocks, block size, ..., key heads, head size]
KvCache cache_of(const Tensor& keys, int64_t value_offset) {
  constexpr int64_t kMinBlockSize = 16;
  require_floats(keys);
  axis_of(keys, 0);
  const int64_t block_size = axis_of(keys, 1);
  require(block_size >= kMinBlockSize && std::has_single_bit(static_cast<uint64_t>(block_size)), "a block of ",
          keys.name(), " must hold a power of two of positions, at least ", kMinBlockSize, ", but holds ", block_size);
  require(keys.stride(-1) == 1 || keys.size(-1) == 1, "the last axis of ", keys.name(), " must be contiguous");
  return {.data = {keys.data(), keys.type()},
          .value_offset = value_offset,
          .page_stride = keys.stride(0),
          .head_stride = keys.stride(-2),
          .slot_stride = keys.stride(1),
          .page_shift = std::countr_zero(static_cast<uint64_t>(block_size))};
}

Heads heads_of(const Tensor& q, const Tensor& keys) {
  const int64_t size = axis_of(keys, keys.ndim() - 1);
  const Heads heads{axis_of(q.has_shape({kAnySize, kAnySize}), 1) / size, axis_of(keys, keys.ndim() - 2), size};
  require(heads.width() == q.size(1) && heads.queries % heads.keys == 0, "a row of q must hold a multiple of ",
          heads.keys, " heads of ", size, ", but has ", q.size(1), " values");
  require(heads.queries + heads.keys <= kMaxHeads && heads.qkv_width() <= kLargestAxis, "q has too many heads");
  return heads;
}

BatchTables take_tables(Workspace& room, int64_t sequences, int64_t table_stride) {
  return {room.take<int32_t>(sequences + 1), room.take<int32_t>(sequences),
          room.take<int32_t>(sequences * table_stride)};
}

Batch batch_of(const BatchTables& tables, int64_t sequences, int64_t table_stride, const KvCache& cache) {
  Batch batch;
  batch.query_starts = tables.query_starts;
  batch.lengths = tables.lengths;
  batch.page_table = tables.page_table;
  batch.table_stride = table_stride;
  batch.sequences = static_cast<int32_t>(sequences);
  batch.cache = cache;
  return batch;
}

void check_pages(const Context& context, const Batch& batch, int64_t pages) {
  for (int64_t index = 0; can_read(context) && index < batch.sequences * batch.table_stride; ++index) {
    const int32_t page = batch.page_table[index];
    require(page >= 0 && page < pages, "a block table names block ", page, ", but the cache has ", pages);
  }
}

Atom* atoms_in(const Tensor& atoms) { return reinterpret_cast<Atom*>(int32_of(atoms, {kAnySize, 8})); }

void measure(const Tensor& atoms, int64_t* sizes) {
  const Atom* all = atoms_in(atoms);
  std::fill_n(sizes, int{kAtomSizes}, 0);
  for (int64_t index = 0; index < atoms.size(0); ++index) {
    const Atom& atom = all[index];
    require(atom.address() != 0, "atom ", index, " has no block table");
    require(atom.first_token == sizes[kTokens], "atom ", index, " must start at row ", sizes[kTokens],
            ", but starts at ", atom.first_token);
    require(atom.tokens >= 1 && atom.tokens <= atom.length && atom.length <= kLargestAxis, "atom ", index,
            " cannot have ", atom.tokens, " queries and ", atom.length, " keys");
    sizes[kTokens] += atom.tokens;
    if (sizes[kTokens] == index + 1) sizes[kDecodes] = index + 1;
    sizes[kMaxQueries] = std::max<int64_t>(sizes[kMaxQueries], atom.tokens);
    sizes[kMaxLength] = std::max<int64_t>(sizes[kMaxLength], atom.length);
  }
}

void check_sizes(const Context& context, const Tensor& atoms, const List<int64_t>& sizes, int64_t rows) {
  require(sizes.size() == kAtomSizes, "sizes must have ", int{kAtomSizes}, " items, but has ", sizes.size());
  require(sizes[kTokens] <= rows, "the atoms have ", sizes[kTokens], " queries, but q has ", rows, " rows");
  bool agrees = sizes[kDecodes] >= 0 && sizes[kDecodes] <= atoms.size(0) && atoms.size(0) <= sizes[kTokens] &&
                sizes[kMaxLength] >= 1 && sizes[kMaxLength] <= kLargestAxis;
  if (can_read(context)) {
    int64_t measured[kAtomSizes];
    measure(atoms, measured);
    for (int index = 0; index < kAtomSizes; ++index) agrees = agrees && sizes[index] == measured[index];
  }
  require(agrees, "sizes must be those of the atoms");
}

}  // namespace

int64_t append(const Context& context, const Tensor& cache, const Tensor& q, const Tensor& k, const Tensor& v,
               int64_t rotated, double theta, const Tensor& frequencies, const Tensor& seqs,
               const Tensor& tokens_to_seq, const Tensor& kv_ptrs, const Tensor& workspace) {
  Attention job;
  job.heads = heads_of(q, cache.has_shape({kAnySize, kAnySize, 2, kAnySize, kAnySize}));
  job.tokens = row_count(q);
  v.has_shape_of(k.has_shape({job.tokens, job.heads.key_width()}));
  require(rotated >= 0 && rotated <= job.heads.size && rotated % 2 == 0, "RoPE must rotate an even number of a head's ",
          job.heads.size, " elements, not ", rotated);
  if (frequencies) frequencies.has_shape({rotated / 2});
  require(frequencies || rotated == 0 || theta > 0, "theta must be positive, but is ", theta);
  const KvCache pages = cache_of(cache, cache.stride(2));
  const int64_t* addresses = int64_of(kv_ptrs, seqs.size(0));

  Workspace room(workspace);
  auto* own = room.take<float>(attention_workspace(job.heads));
  job.qkv = room.take<float>(job.tokens * job.heads.qkv_width());
  const BatchTables tables = take_tables(room, job.tokens, 1);
  auto* positions = room.take<int64_t>(job.tokens);
  auto* wide_frequencies = room.take<float>(rotated / 2);
  RopeTable rope;
  if (rotated > 0) {
    job.heads.unrotated = rope.unrotated = job.heads.size - rotated;
    job.rope = rope.out = room.take<float>(job.tokens * job.heads.size);
    rope.positions = positions;
    rope.frequencies = wide_frequencies;
    rope.tokens = job.tokens;
    rope.size = job.heads.size;
  }
  if (!room.is_given() || job.tokens == 0) return room.floats();

  const RaggedTokens tokens = ragged_tokens(context, seqs, tokens_to_seq, job.tokens);
  require(!can_read(context) || std::count(addresses, addresses + kv_ptrs.count(), 0) == 0, "kv_ptrs holds a null");
  for_each_element(context, job.tokens, job.heads.qkv_width(),
                   AppendInputs{tokens, addresses, rows_in(q), rows_in(k), rows_in(v), floats_of(frequencies), theta,
                                static_cast<int32_t>(rotated / 2), pages, job, tables, positions, wide_frequencies});
  const Batch batch = batch_of(tables, job.tokens, 1, pages);
  check_pages(context, batch, cache.size(0));
  append_only(context, rope, job, batch, own);
  if (rotated > 0)
    for_each_element(context, job.tokens, job.heads.width(), Copy{{{job.qkv}, job.heads.qkv_width()}, rows_in(q)});
  return room.floats();
}

// One atom for each sequence, since the engine tiles the queries itself. So DeepSpeed's buffer always has room.
int64_t build_atoms(const Context& context, const Tensor& atoms, const Tensor& batch, const Tensor& seqs,
                    const Tensor& kv_ptrs, int64_t block_size) {
  require(can_read(context), "atoms are built from tensors on the CPU");
  require(block_size >= 1 && block_size <= kLargestAxis, "a block cannot hold ", block_size, " positions");
  const Sequence* sequences = sequences_in(seqs);
  const int64_t* addresses = int64_of(kv_ptrs, kAnySize);
  Atom* out = atoms_in(atoms);
  const int32_t count = int32_of(batch, {2})[1];
  const int64_t most = std::min({atoms.size(0), seqs.size(0), kv_ptrs.size(0)});
  require(count >= 0 && count <= most, "the batch has ", count, " sequences, but the tensors have room for ", most);
  for (int32_t index = 0; index < count; ++index) {
    const Sequence& sequence = sequences[index];
    const int64_t length = int64_t{sequence.past} + sequence.tokens;
    require(sequence.tokens >= 1 && sequence.past >= 0 && length <= kLargestAxis, "sequence ", index, " cannot have ",
            sequence.tokens, " new tokens after ", sequence.past);
    const auto address = static_cast<uint64_t>(addresses[index]);
    out[index] = {{static_cast<uint32_t>(address), static_cast<uint32_t>(address >> 32)},
                  sequence.first_token,
                  sequence.tokens,
                  static_cast<int32_t>(ceil_div(length, block_size)),
                  static_cast<int32_t>(length),
                  sequence.past,
                  0};
  }
  return count;
}

void atom_sizes(const Context& context, const Tensor& atoms, const Tensor& sizes) {
  require(can_read(context), "atoms are measured on the CPU");
  measure(atoms, int64_of(sizes, kAtomSizes));
}

int64_t attend(const Context& context, const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& atoms, const List<int64_t>& sizes, double scale, const Tensor& workspace) {
  Attention job;
  job.heads = heads_of(q, k.has_shape({kAnySize, kAnySize, kAnySize, kAnySize}));
  job.scoring.scale = static_cast<float>(scale);
  v.has_shape_of(k).has_type(k.type());
  for (int axis = 0; axis < k.ndim(); ++axis)
    require(k.size(axis) == 1 || v.stride(axis) == k.stride(axis), "v must have the strides of k");
  const KvCache pages =
      cache_of(k, (reinterpret_cast<intptr_t>(v.data()) - reinterpret_cast<intptr_t>(k.data())) / size_of(k.type()));
  const Rows queries = rows_in(q);
  const Floats results = floats_of(out.has_shape_of(q));
  const Atom* all = atoms_in(atoms);
  const int64_t sequences = atoms.size(0);
  if (sequences == 0) return 0;
  check_sizes(context, atoms, sizes, row_count(q));
  job.tokens = sizes[kTokens];

  Workspace room(workspace);
  auto* own = room.take<float>(attention_workspace(job.heads));
  job.qkv = room.take<float>(job.tokens * job.heads.qkv_width());
  job.out = {room.take<float>(job.tokens * job.heads.width())};
  const int64_t table_stride = ceil_div(sizes[kMaxLength], k.size(1));
  const BatchTables tables = take_tables(room, sequences, table_stride);
  if (!room.is_given()) return room.floats();

  for_each_element(context, sequences, table_stride, AtomTables{all, pages.page_shift, table_stride, tables});
  Batch batch = batch_of(tables, sequences, table_stride, pages);
  batch.decodes = static_cast<int32_t>(sizes[kDecodes]);
  batch.max_queries = static_cast<int32_t>(sizes[kMaxQueries]);
  batch.max_length = static_cast<int32_t>(sizes[kMaxLength]);
  check_pages(context, batch, k.size(0));
  attend_only(context, queries, job, batch, results, own);
  return room.floats();
}

}  // namespace opsmith::inference::fastgen
