"""`gemm` against float64. The forward pass's tests have its norms, gates and residuals."""

import pytest
import torch
from matrices import (
    FORMATS,
    GROUPED,
    TYPES,
    Matrix,
    assert_product,
    assert_product_with,
    coded_matrix,
    group_of,
    only_on_gpu,
    random_matrix,
    values_of,
)

KINDS = [
    *((dtype, layout) for dtype in TYPES for layout in (False, True)),
    *((name, False) for name in FORMATS + GROUPED),
]
every_kind = pytest.mark.parametrize(("storage", "column_major"), KINDS, ids=str)


def gemm(backend, x, matrix, dtype=torch.float32):
    """NaN shows a write past the output or the workspace, and a read of what was never written."""
    out = torch.full((len(x) + 1, len(matrix.weight)), torch.nan, dtype=dtype, device=backend.device)
    size = backend.op.gemm_workspace_size(matrix.handle, len(x))
    workspace = torch.full((size + 1024,), torch.nan, device=backend.device)
    backend.op.gemm(x, matrix.handle, out[:-1], workspace[:size])
    assert out[-1].isnan().all() and workspace[size:].isnan().all()
    return out[:-1]


def rounding_of(backend, storage, dtype):
    """Seven standard deviations, since these tests check a billion outputs.

    A rounding is uniform over a last place, which is eps / m of a number whose significand is m. With m log-uniform,
    its variance is 0.541 eps² / 12, or (1.5 eps / 7)². An output has two: of the inputs, and of split-K's partial sums
    or a CPU's decoded weights. Beside codes a GPU has four: of inputs, scales, decoded weights and partial sums. The
    rounding of the output itself is smaller than what `assert_product` allows for its size.
    """
    roundings = 4 if storage not in TYPES and backend.device == "cuda" else 2
    return 1.5 * roundings**0.5 * torch.finfo(dtype).eps


def check(backend, storage, matrix, tokens):
    """Into float32, and into 16 bits, where the inputs may be rounded."""
    x = torch.randn(tokens, matrix.weight.shape[1], device=backend.device)
    assert_product_with(gemm(backend, x, matrix), x, matrix, 1e-5)
    # Beside codes they take the output's type on a GPU, and a CPU may round them to bfloat16.
    either = [torch.bfloat16] if backend.device == "cpu" else TYPES[1:]
    for dtype in [storage] if storage in TYPES[1:] else [torch.float16] if storage in TYPES else either:
        assert_product_with(gemm(backend, x, matrix, dtype), x, matrix, rounding_of(backend, storage, dtype))


@every_kind
def test_a_small_product(backend, storage, column_major):
    check(backend, storage, random_matrix(backend, storage, 72, 192, torch.float32, column_major=column_major), 40)


@only_on_gpu
@every_kind
@pytest.mark.parametrize(("rows", "columns"), [(8, 64), (200, 576), (136, 4160), (3000, 192), (20008, 128)])
def test_every_tiling_and_its_edges(backend, storage, column_major, rows, columns):
    matrix = random_matrix(backend, storage, rows, columns, torch.float16, column_major=column_major)
    for tokens in (33, 64, 65, 129, 190, 257, 440, 700, 2100):
        check(backend, storage, matrix, tokens)


@only_on_gpu
@pytest.mark.parametrize("storage", [*TYPES, "int8", "int4", *GROUPED[:2]], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (1001, 96), (131, 1056)])
def test_odd_rows_and_a_short_last_k_tile(backend, storage, rows, columns):
    check(backend, storage, random_matrix(backend, storage, rows, columns, torch.float32), 150)


@only_on_gpu
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(("rows", "columns", "offset"), [(37, 99, 0), (40, 128, 1)])
def test_what_the_gemm_does_not_take_goes_to_a_gemv(backend, column_major, rows, columns, offset):
    matrix = random_matrix(backend, torch.float16, rows, columns, None, offset, column_major)
    check(backend, torch.float16, matrix, 100)


@only_on_gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", FORMATS + GROUPED)
def test_every_code_in_every_column(backend, name, dtype):
    """A code less its zero point has at most 8 bits, so with these scales nothing is rounded."""
    values = values_of(name).to(backend.device)
    numbers = (~values.isnan()).nonzero().flatten()
    codes = torch.stack([numbers.roll(column) for column in range(320)], 1)
    reach = 4 if dtype == torch.float16 else 20
    exponents = torch.randint(-reach, reach, (len(codes), -(-320 // group_of(name))), device=backend.device)
    matrix = coded_matrix(backend, name, codes, 2.0**exponents)
    out = gemm(backend, torch.eye(320, device=backend.device), matrix, dtype)
    assert torch.equal(out.t().double(), matrix.weight)


@only_on_gpu
@pytest.mark.parametrize("name", ["int8", "fp8_e4m3"])
def test_a_scale_below_float16s_range_keeps_its_precision(backend, name):
    codes = torch.randint(127, (64, 256), device=backend.device)
    matrix = coded_matrix(backend, name, codes, (torch.rand(64, 2, device=backend.device) + 1) * 1e-6)
    x = torch.randn(50, 256, device=backend.device) * 100
    out = gemm(backend, x, matrix, torch.float16)
    assert_product(out, x, matrix.weight, None, rounding_of(backend, name, torch.float16))


@only_on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scales_of_any_size_and_sign(backend, dtype):
    scales = torch.tensor([[0, 1, 0, 2], [1e15, 1e-30, -1, 0], [1e-30, 1e15, 1, 1e-9], [1, torch.nan, 1, 1]] * 2)
    codes = torch.randint(256, (8, 512), device=backend.device)
    matrix = coded_matrix(backend, "int8", codes, scales.to(backend.device))
    x = torch.randn(50, 512, device=backend.device)
    out = gemm(backend, x, matrix, dtype)
    spoiled = matrix.weight.isnan().any(1)
    assert out[:, spoiled].isnan().all()
    assert_product(out[:, ~spoiled], x, matrix.weight[~spoiled], None, max(rounding_of(backend, "int8", dtype), 1e-5))


@only_on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_and_inputs_far_outside_float16(backend, dtype):
    sizes = torch.logspace(-15, 15, 48, device=backend.device)[:, None]
    weight = (torch.randn(48, 512, device=backend.device) * sizes).to(dtype)
    x = torch.randn(48, 512, device=backend.device) * sizes
    assert_product(gemm(backend, x, Matrix(backend.op.matrix(weight, None), weight, None)), x, weight, None, 1e-5)


@only_on_gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_bad_token_or_weight_spoils_only_its_own_outputs(backend, dtype):
    """NaN lies on both sides of the weights too."""
    memory = torch.randn(32 + 24 * 200 + 32, device=backend.device).to(dtype)
    memory[:32] = memory[-32:] = torch.nan
    weight = memory[32:-32].view(24, 200)
    weight[0, 7] = torch.inf
    x = torch.randn(50, 200, device=backend.device)
    x[0, 0], x[1, 199] = torch.nan, torch.inf
    out = gemm(backend, x, Matrix(backend.op.matrix(weight, None), weight, None))
    assert not out[:2].isfinite().any() and not out[:, 0].isfinite().any()
    assert_product(out[2:, 1:], x[2:], weight[1:], None, 1e-5)


@only_on_gpu
@pytest.mark.parametrize("storage", [torch.bfloat16, "int4"], ids=str)
def test_split_k_repeats_bit_for_bit(backend, storage):
    matrix = random_matrix(backend, storage, 512, 4096)
    x = torch.randn(100, 4096, device=backend.device)
    for dtype in (torch.float32, torch.bfloat16):
        first = gemm(backend, x, matrix, dtype)
        assert all(torch.equal(gemm(backend, x, matrix, dtype), first) for _ in range(10))


@only_on_gpu
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, "int4", "int8"], ids=str)
@pytest.mark.parametrize(
    ("rows", "columns", "tokens"), [(6100, 4096, 500), (21000, 2048, 250), (4096, 8192, 250), (2048, 8192, 250)]
)
def test_stream_k_leaves_its_workspace_ready_for_the_next_call(backend, storage, rows, columns, tokens):
    """tests/cpp/tiling/gemm_test.cpp shows that an H100 has stream-K at these sizes."""
    matrix = random_matrix(backend, storage, rows, columns)
    dtype = storage if storage in TYPES else torch.bfloat16
    inputs = torch.randn(2, tokens, columns, device=backend.device)
    outs = inputs.new_full((6, tokens, rows), torch.nan, dtype=dtype)
    workspace = inputs.new_full((backend.op.gemm_workspace_size(matrix.handle, tokens),), torch.nan)
    for call, out in enumerate(outs):
        backend.op.gemm(inputs[call % 2], matrix.handle, out, workspace)
    for x, out in zip(inputs, outs, strict=False):
        assert_product_with(out, x, matrix, rounding_of(backend, storage, dtype))
    assert torch.equal(outs[2:], outs[:-2])


@only_on_gpu
def test_a_workspace_that_is_too_small_is_refused(backend):
    matrix = random_matrix(backend, torch.float16, 64, 64)
    x = torch.randn(100, 64, device=backend.device)
    with pytest.raises(ValueError, match="workspace must hold"):
        backend.op.gemm(x, matrix.handle, torch.empty_like(x), x.new_empty(16))


def test_a_workspace_that_overlaps_an_argument_is_refused(backend):
    matrix = random_matrix(backend, torch.float16, 8, 8)
    memory = torch.zeros(4096, device=backend.device)
    with pytest.raises(ValueError, match="workspace must not overlap x"):
        backend.op.gemm(memory[8:16], matrix.handle, memory.new_empty(8), memory)
