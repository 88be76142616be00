"""The edges of the grouped GEMM's tiles on a GPU. test_experts.py has what both back ends share."""

import pytest
import torch
from matrices import FORMATS, GROUPED, TYPES, assert_product_with, only_on_gpu
from mixtures import random_experts
from test_experts import check_groups, grouped_gemm, scratch
from test_gemm import rounding_of

pytestmark = only_on_gpu

# Every width of a tile and one slot more, an expert with several bands of tiles, and empty ones at both ends.
EVERY_WIDTH = [0, 1, 32, 33, 64, 65, 96, 0, 0, 97, 128, 129, 160, 161, 192, 193, 224, 225, 256, 257, 513, 4700, 0]
# Narrow tiles, of which one expert needs many.
SKEWED = [700, *[expert % 19 for expert in range(140)]]

KINDS = [
    *((dtype, layout) for dtype in TYPES for layout in ("rows", "columns", "separate")),
    *((name, "rows") for name in FORMATS + GROUPED),
]


@pytest.mark.parametrize("counts", [EVERY_WIDTH, SKEWED], ids=["every width", "skewed"])
@pytest.mark.parametrize(("storage", "layout"), KINDS, ids=str)
def test_every_tile(backend, storage, layout, counts):
    """200 rows are a pair of tiles, and 328 three that work alone. The last k-tile is short."""
    for rows, dtypes in [(200, [torch.float32, torch.bfloat16]), (328, [torch.float16])]:
        bias_type = None if layout == "separate" else torch.float32
        columns = 192 if "fp6" in str(storage) else 160
        experts = random_experts(backend, storage, len(counts), rows, columns, bias_type, layout)
        for dtype in dtypes:
            check_groups(backend, storage, experts, counts, dtype)


@pytest.mark.parametrize("storage", [torch.bfloat16, "int4_zero_point/64"], ids=str)
def test_more_tiles_than_multiprocessors(backend, storage):
    """17 row tiles leave one block of a pair without rows."""
    counts = [300, 0, 41, 600, 1, 255] * 4
    check_groups(backend, storage, random_experts(backend, storage, len(counts), 2120, 512), counts, torch.bfloat16)


def test_a_tile_loads_the_next_experts_slots_and_ignores_them(backend):
    experts = random_experts(backend, torch.bfloat16, 3, 64, 128)
    x = torch.randn(240, 128, device=backend.device).bfloat16()
    x[70:170] = torch.nan
    found = grouped_gemm(backend, x, [experts], [70, 100, 70], dtype=torch.bfloat16)
    assert found[1].isnan().all()
    for out, rows, matrix in zip(found[::2], (x[:70], x[170:]), experts.matrices[::2], strict=True):
        assert_product_with(out, rows, matrix, rounding_of(backend, torch.bfloat16, torch.bfloat16))


@pytest.mark.parametrize("ends", [[900, 0, 900, 0], [-5, 2**40, 7, 901]], ids=str)
def test_wrong_ends_write_nothing_outside_the_output(backend, ends):
    op, matrices = backend.op, [random_experts(backend, torch.float16, 4, 128, 64).handle]
    x = torch.randn(900, 64, device=backend.device).half()
    out = torch.full((1500, 128), torch.nan, dtype=x.dtype, device=backend.device)
    size = op.grouped_gemm_workspace_size(matrices, 900, 900)
    workspace = scratch(backend, size + 1024)
    op.grouped_gemm(
        x, [], matrices, "identity", None, x.new_tensor(ends, dtype=torch.int64), out[300:-300], workspace[:size]
    )
    assert out[300:-300].isfinite().all()
    assert out[:300].isnan().all() and out[-300:].isnan().all() and workspace[size:].isnan().all()
