"""`ragged_device_ops` from the embedding to the last rows, against float64."""

import pytest
import torch
from fastgen_support import FLOATS, HALVES, Batch, assert_rounded, integers, ragged, unwritten

# Each sequence's cached and new tokens.
STEPS = {
    "decodes": [(0, 1), (15, 1), (16, 1), (4100, 1)],
    "decodes, then prompts": [(33, 1), (700, 1), (0, 131), (45, 19), (5, 2)],
    "any order": [(7, 21), (90, 1), (0, 3), (0, 1)],
    "short prompts": [(40, 1), (0, 5), (14, 3)],
    "many decodes": [(3 * index, 1) for index in range(40)],
}
# Query heads, key heads, and the size of a head.
HEADS = [(6, 2, 64), (2, 2, 128), (11, 1, 80), (2, 1, 192), (3, 3, 10)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rotated(heads, positions, frequencies):
    pairs = len(frequencies)
    angles = positions.double()[:, None, None] * frequencies.double()
    low, high, rest = heads.double().split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin(), rest], -1)


class Layer:
    """One layer's step. Slots that hold no key are NaN, and blocks before `first_block` are never touched."""

    def __init__(self, sizes, heads, dtype, device, first_block=0, **options):
        self.batch = batch = Batch(sizes, device, first_block=first_block, **options)
        queries, keys, self.size = heads
        self.cache = torch.empty(batch.blocks, batch.block_size, 2, keys, self.size, dtype=dtype, device=device)
        self.used = self.cache[first_block:].fill_(torch.nan)
        for sequence, (past, _) in enumerate(sizes):
            blocks, slots = batch.places(sequence)
            self.cache[blocks[:past], slots[:past]] = torch.randn(past, 2, keys, self.size, device=device).to(dtype)
        self.qkv = torch.randn(batch.rows, (queries + 2 * keys) * self.size, device=device).to(dtype)
        self.q, self.k, self.v = self.qkv.split([queries * self.size, keys * self.size, keys * self.size], 1)

    def heads(self, rows):
        return rows[: self.batch.tokens].unflatten(1, (-1, self.size)).double()

    def check_append(self, function, frequencies, *settings):
        batch = self.batch
        q, k, v = map(self.heads, (self.q.clone(), self.k.clone(), self.v.clone()))
        written = int(self.used.isfinite().sum()) + k.numel() + v.numel()
        function(self.cache, self.q, self.k, self.v, *settings, *batch.meta)
        # The angle is a float32 product, as transformers' is.
        noise = 1e-5 + 5e-7 * float(batch.positions.max())
        new = [[place[past:] for place in batch.places(index)] for index, (past, _) in enumerate(batch.sizes)]
        stored = self.cache[tuple(map(torch.cat, zip(*new, strict=True)))]
        assert_rounded(self.heads(self.q).to(self.q.dtype), rotated(q, batch.positions, frequencies), noise)
        assert_rounded(stored[:, 0], rotated(k, batch.positions, frequencies), noise)
        assert torch.equal(stored[:, 1].double(), v) and torch.equal(self.heads(self.k), k)
        assert int(self.used.isfinite().sum()) == written

    def check_attention(self, atoms=None):
        batch, before = self.batch, self.used.clone()
        out = unwritten(*self.q.shape, dtype=self.q.dtype, device=self.q.device)
        atoms = batch.atoms() if atoms is None else atoms
        ragged.flash_attn_by_atoms(out, self.q, self.cache[:, :, 0], self.cache[:, :, 1], atoms, 0.1, True)
        expected = []
        for sequence, q in enumerate(self.heads(self.q).split([new for _, new in batch.sizes])):
            cached = self.cache[batch.places(sequence)].double()
            k, v = cached.repeat_interleave(q.shape[1] // cached.shape[2], 2).unbind(1)
            is_later = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
            scores = (0.1 * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(is_later, -torch.inf)
            expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
        # A GPU's flash attention rounds its queries and weights to 16 bits.
        noise = 2 * torch.finfo(out.dtype).eps if out.is_cuda and out.element_size() == 2 else 2e-5
        assert_rounded(out[: batch.tokens], torch.cat(expected), noise)
        assert out[batch.tokens :].isnan().all() and torch.equal(self.used.nan_to_num(9), before.nan_to_num(9))


def frequencies_for(rotary_size, theta, device):
    return theta ** -(torch.arange(0, rotary_size, 2, device=device).double() / rotary_size)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("step", STEPS)
def test_rope_append_and_attend(device, dtype, heads, step):
    layer = Layer(STEPS[step], heads, dtype, device, block_size=128 if heads[2] == 64 else 16)
    layer.check_append(ragged.kv_rotary_embeddings, frequencies_for(heads[2], 5e4, device), heads[2], 5e4)
    layer.check_attention()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rotary_size", [0, 6, 32, 80])
def test_partial_trained_and_no_rope_with_padding(device, dtype, rotary_size):
    def layer():
        return Layer(STEPS["any order"], (4, 2, 80), dtype, device, padding=5)

    if rotary_size:
        layer().check_append(ragged.kv_rotary_embeddings, frequencies_for(rotary_size, 1e4, device), rotary_size, 1e4)
    trained, last = torch.rand(rotary_size // 2, device=device).to(dtype), layer()
    if rotary_size:
        last.check_append(ragged.kv_trained_rotary_embeddings, trained, trained)
    else:
        last.check_append(ragged.linear_kv_copy, trained)
    last.check_attention()


@pytest.mark.parametrize("size", [64, 10])
def test_a_cache_of_more_than_2_to_the_31_elements(device, size):
    first_block = 2**31 // (64 * 2 * 2 * size) + 1
    sizes = STEPS["decodes, then prompts"]
    layer = Layer(sizes, (4, 2, size), torch.float16, device, first_block, block_size=64)
    assert layer.used.storage_offset() > 2**31
    layer.check_append(ragged.kv_rotary_embeddings, frequencies_for(size, 1e4, device), size, 1e4)
    layer.check_attention()


def test_one_buffer_of_atoms_serves_step_after_step(device):
    atoms = torch.empty(2, 8, dtype=torch.int32, device=device)
    for sizes in ([(3, 1), (4, 1)], [(300, 1), (0, 40)], [(0, 30), (50, 1)]):
        layer = Layer(sizes, HEADS[0], torch.float16, device)
        layer.check_append(ragged.linear_kv_copy, torch.empty(0, device=device))
        layer.check_attention(atoms.copy_(layer.batch.atoms())[:2])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_embedding_and_last_rows(device, dtype, id_type):
    batch = Batch(STEPS["any order"], device, padding=3)
    table, position_table = (torch.randn(rows, 37, device=device).to(dtype) for rows in (11, 50))
    ids = torch.randint(11, (batch.rows,), dtype=id_type, device=device)
    expected = table[ids[: batch.tokens].long()].double()
    out = torch.zeros(batch.rows, 37, dtype=dtype, device=device)
    ragged.ragged_embed(out, ids, table, None, 0, *batch.meta)
    assert_rounded(out[: batch.tokens], expected)
    ragged.ragged_embed(out, ids, table, position_table, 2, *batch.meta)
    assert_rounded(out[: batch.tokens], expected + position_table[(batch.positions + 2).clamp(max=49)])
    assert not out[batch.tokens :].any()

    ragged.gather_for_logits(last := unwritten(4, 37, dtype=dtype, device=device), out, batch.batch, batch.seqs)
    assert torch.equal(last, out[[start - 1 for start in batch.starts[1:]]])

    ids[:2] = integers([11, -1], device)
    ragged.ragged_embed(out, ids, table, None, 0, *batch.meta)
    assert out[:2].isnan().all() and out[2:].isfinite().all()


def test_bad_tables_are_refused_before_the_cache_changes():
    layer = Layer([(3, 2), (0, 1)], HEADS[0], torch.float16, "cpu")
    batch, cache, before = layer.batch, layer.cache, layer.cache.clone()
    out, atoms = torch.empty(layer.q.shape).half(), batch.atoms()

    def append():
        ragged.linear_kv_copy(cache, layer.q, layer.k, layer.v, *batch.meta)

    def attend(atoms=atoms, causal=True, slots=16):
        ragged.flash_attn_by_atoms(out, layer.q, cache[:, :slots, 0], cache[:, :slots, 1], atoms, 0.1, causal)

    batch.tables[1][0] = 2
    for call, message in [
        (append, "names block 2, but the cache has 2"),
        (attend, "names block 2, but the cache has 2"),
        (lambda: attend(causal=False), "always causal"),
        (lambda: attend(slots=12), "power of two"),
        (lambda: attend(atoms.flip(0)), "atom 0 must start at row 0"),
        (lambda: attend(torch.zeros_like(atoms)), "atom 0 has no block table"),
        (lambda: ragged.build_atoms(atoms[:1], batch.batch, batch.seqs, batch.kv_ptrs, 64, 16), "room for 1"),
        (lambda: (batch.meta[2].fill_(2), append()), "is 2, but there are 2 sequences"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert torch.equal(cache.nan_to_num(9), before.nan_to_num(9))
