"""The CPU's kernels for many tokens, against float64: the blocked GEMM and flash attention."""

import instruction_sets
import pytest
import torch
from matrices import (
    FORMATS,
    GROUPED,
    STORAGES,
    TYPES,
    Matrix,
    assert_product,
    assert_product_with,
    check_product,
    multiply,
    random_matrix,
)
from transformer import LLAMA, MASKS, Model

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.parametrize("backend", instruction_sets.COMPILED, indirect=True),
]
LAYOUTS = [(storage, False) for storage in STORAGES + GROUPED] + [(dtype, True) for dtype in TYPES]
# Rows, columns and tokens that end within a strip, a run and a group, and that fill several tasks, chunks and passes.
SHAPES = [(1, 1, 33), (13, 31, 47), (97, 257, 48), (50, 1100, 65), (401, 70, 34), (35, 40, 530)]


@pytest.mark.parametrize(("storage", "column_major"), LAYOUTS, ids=str)
def test_gemm_at_the_edges_of_its_blocks(backend, storage, column_major):
    for rows, columns, tokens in SHAPES:
        matrix = random_matrix(backend, storage, rows, columns, torch.float16, offset=1, column_major=column_major)
        check_product(backend, storage, matrix, tokens)


@pytest.mark.parametrize(("storage", "column_major"), [(torch.bfloat16, True), (torch.bfloat16, False)], ids=str)
def test_gemm_in_bfloat16_adds_in_float32(backend, storage, column_major):
    """With inputs that need no rounding, only the output's is left, on AMX and AVX512-BF16 too."""
    for rows, columns, tokens in [*SHAPES, (40, 64, 7), (33, 96, 16)]:
        matrix = random_matrix(backend, storage, rows, columns, storage, offset=1, column_major=column_major)
        x = torch.randn(tokens, columns).bfloat16().float()
        torch.testing.assert_close(
            multiply(backend, x, matrix, storage).double(), matrix(x.double()), rtol=2**-8, atol=1e-5
        )


@pytest.mark.parametrize("name", FORMATS + GROUPED[:1])
@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_gemm_of_codes_is_as_precise_as_its_output(backend, name, dtype):
    for rows, columns, tokens in SHAPES[:4]:
        matrix, x = random_matrix(backend, name, rows, columns), torch.randn(tokens, columns)
        assert_product_with(multiply(backend, x, matrix, dtype), x, matrix, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("column_major", [False, True])
def test_gemm_keeps_what_is_no_number_to_its_own_outputs(backend, dtype, column_major):
    """The weights start at an odd byte, with NaN on both sides."""
    memory = torch.randn(64 + 21 * 203 + 64).to(dtype)
    memory[:64] = memory[-64:] = torch.nan
    memory[64] = torch.inf
    memory = torch.frombuffer(bytearray(b"{" + memory.view(torch.uint8).numpy().tobytes()), dtype=dtype, offset=1)
    weight = memory[64:-64].view(203, 21).t() if column_major else memory[64:-64].view(21, 203)
    x = torch.randn(40, 203)
    x[1, 0], x[2, 202] = torch.nan, torch.inf
    out = multiply(backend, x, Matrix(backend.op.matrix(weight, None), weight, None), dtype)
    assert not out[1:3].isfinite().any() and not out[:, 0].isfinite().any()
    sound = [0, *range(3, 40)]
    assert_product(out[sound, 1:], x[sound], weight.clone()[1:], None, max(2 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize(("heads", "key_heads", "head_size"), [(2, 2, 64), (6, 2, 20), (7, 1, 2), (2, 1, 272)])
@pytest.mark.parametrize("cache_type", TYPES, ids=str)
def test_flash_attention_over_several_tiles(backend, heads, key_heads, head_size, cache_type):
    model = Model(backend, heads, head_size, key_heads=key_heads, width=32, layers=1, head_norms=True, **LLAMA)
    for sequences, queries, past in [(1, 8, 0), (2, 49, 0), (1, 17, 95), (1, 300, 7)]:
        model.check_random(sequences, queries, past, cache_type=cache_type)


@pytest.mark.parametrize("kind", [None, *MASKS], ids=str)
def test_flash_attention_under_windows_and_masks(backend, kind):
    model = Model(backend, 6, 16, key_heads=2, width=32, layers=4, windows=(0, 1, 13, 70), **LLAMA)
    for queries, past in [(9, 0), (110, 60)]:
        model.check_random(2, queries, past, None if kind is None else model.mask(kind, 2, queries, past))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_neither_threads_nor_pieces_change_a_prompt(backend, set_num_threads, dtype):
    model = Model(backend, 6, 32, dtype, key_heads=2, inner=420, windows=(0, 50), column_major=(False, True), **LLAMA)
    x = model.tokens(1, 150).to(dtype)

    def run(threads, pieces):
        set_num_threads(threads)
        cache = model.cache(1, 0, 150, dtype)
        return torch.cat([model.step(x[:, start:end], cache, start)[0] for start, end in pieces], 1)

    whole = run(1, [(0, 150)])
    assert whole.isfinite().all()
    assert torch.equal(run(7, [(0, 150)]), whole)
    assert torch.equal(run(2, [(0, 37), (37, 101), (101, 150)]), whole)
