"""The GPU's GEMV with a workspace, which brings its prologue kernel, split-K and rounded inputs, against float64."""

import pytest
import torch
from matrices import FORMATS, GROUPED, TYPES, assert_product, only_on_gpu, random_matrix, tolerance_for
from test_forward import Served
from test_gemm import gemm
from transformer import LLAMA, Model

pytestmark = only_on_gpu

KINDS = [
    *((dtype, layout) for dtype in TYPES for layout in (False, True)),
    *((name, False) for name in (*FORMATS, *GROUPED)),
]


@pytest.mark.parametrize(("storage", "column_major"), KINDS, ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(8, 64), (200, 576), (2568, 8256), (40008, 192)])
def test_every_tile_of_tokens(backend, storage, column_major, rows, columns):
    matrix = random_matrix(backend, storage, rows, columns, torch.float16, column_major=column_major)
    for tokens in (1, 2, 4, 5, 8, 9, 16, 17, 32):
        x = torch.randn(tokens, columns, device=backend.device)
        assert_product(gemm(backend, x, matrix), x, matrix.weight, matrix.bias, tolerance_for(backend, storage))
        for dtype in TYPES[1:]:
            assert_product(gemm(backend, x, matrix, dtype), x, matrix.weight, matrix.bias, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("storage", [torch.float16, torch.float32, "int4_zero_point/64"], ids=str)
def test_tokens_of_any_size_and_a_bad_one(backend, storage):
    matrix = random_matrix(backend, storage, 1024, 8192)
    x = torch.randn(8, 8192, device=backend.device) * torch.logspace(-30, 30, 8, device=backend.device)[:, None]
    x[0, 5000] = torch.nan
    out = gemm(backend, x, matrix)
    assert out[0].isnan().all()
    assert_product(out[1:], x[1:], matrix.weight, None, 1e-5)


@pytest.mark.parametrize("storage", [torch.bfloat16, "int4_zero_point/64"], ids=str)
def test_split_k_repeats_bit_for_bit(backend, storage):
    matrix = random_matrix(backend, storage, 2048, 8192)
    x = torch.randn(16, 8192, device=backend.device)
    first = gemm(backend, x, matrix)
    assert all(torch.equal(gemm(backend, x, matrix), first) for _ in range(10))


@pytest.mark.parametrize(
    ("options", "model_type"),
    [
        ({**LLAMA, "storage": torch.bfloat16}, torch.bfloat16),
        ({**LLAMA, "storage": torch.float16, "biases": True}, torch.float16),
        ({**LLAMA, "storage": "int4/64"}, torch.bfloat16),
        ({**LLAMA, "storage": "int4/32"}, torch.float16),
        # Random zero points magnify the rounding of a 16-bit model.
        ({**LLAMA, "storage": "int4_zero_point/64"}, torch.float32),
        ({**LLAMA, "storage": "int8"}, torch.bfloat16),
        ({**LLAMA, "storage": torch.float32}, torch.float32),
        ({"storage": torch.float16, "column_major": (True,)}, torch.float32),
    ],
    ids=str,
)
def test_a_norm_after_split_k(backend, options, model_type):
    """The MLP is so wide that any large GPU splits its second product, whose sums the next block's prologue adds."""
    served = Served(
        Model(backend, heads=4, key_heads=2, head_size=64, inner=8192, sharpness=0.5, **options), cache_type=model_type
    )
    for tokens in (3, 5, 8, 16, 30):
        served.check({tokens: tokens})
