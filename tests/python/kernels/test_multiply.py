"""`multiply`, by floats and by codes, against float64."""

import pytest
import torch
from matrices import (
    COMPACT,
    FORMATS,
    GROUPED,
    STORAGES,
    TYPES,
    Matrix,
    assert_product_with,
    check_product,
    coded_matrix,
    group_of,
    multiply,
    only_on_gpu,
    random_matrix,
    tolerance_for,
    values_of,
)

pytestmark = pytest.mark.usefixtures("one_thread")

TOKENS = [1, 2, 3, 8, 9, 16, 31, 32, 33, 64]


@pytest.mark.parametrize("name", FORMATS + GROUPED)
@pytest.mark.parametrize("columns", [256, 259])
def test_every_code_in_every_column(backend, name, columns):
    values = values_of(name).to(backend.device)
    numbers = (~values.isnan()).nonzero().flatten()
    codes = torch.stack([numbers.roll(column) for column in range(columns)], 1)
    scales = 2.0 ** torch.randint(-20, 20, (len(codes), -(-columns // group_of(name))), device=backend.device)
    matrix = coded_matrix(backend, name, codes, scales)
    identity = torch.eye(columns, device=backend.device) * 127  # which int8 holds with a scale of 1
    for tokens in (1, 16):
        decoded = torch.cat([multiply(backend, x, matrix) for x in identity.split(tokens)]).t()
        torch.testing.assert_close(decoded.double(), matrix.weight * 127, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS + GROUPED)
def test_any_number_of_columns(backend, name):
    for columns in [*range(1, 36), *range(61, 68), *range(125, 132), 160, 191, 257, 1001]:
        matrix = random_matrix(backend, name, 1 + columns * 5 % 37, columns, TYPES[columns % 3])
        check_product(backend, name, matrix, 1 + columns % 13)


@pytest.mark.parametrize("storage", STORAGES + GROUPED, ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (37, 96), (16, 128), (100, 416), (71, 576), (21, 2048)])
def test_any_number_of_tokens(backend, storage, rows, columns):
    matrix = random_matrix(backend, storage, rows, columns, torch.bfloat16)
    for tokens in (*TOKENS, 200):
        check_product(backend, storage, matrix, tokens)


@pytest.mark.parametrize("storage", COMPACT + GROUPED[:2], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(19, 14336), (5, 28704), (4099, 64)])
def test_long_rows_and_tall_matrices(backend, storage, rows, columns):
    matrix = random_matrix(backend, storage, rows, columns)
    for tokens in (1, 9, 33):
        check_product(backend, storage, matrix, tokens)


@only_on_gpu
@pytest.mark.parametrize("storage", COMPACT + GROUPED[:3], ids=str)
@pytest.mark.parametrize(
    ("rows", "columns"), [(896, 4864), (4096, 14336), (14336, 4096), (49152, 576), (128257, 1056), (1026, 1024)]
)
def test_model_sized_matrices(backend, storage, rows, columns):
    matrix = random_matrix(backend, storage, rows, columns, torch.float16)
    for tokens in TOKENS:
        check_product(backend, storage, matrix, tokens)


@pytest.mark.parametrize("storage", COMPACT + GROUPED[:1], ids=str)
def test_huge_and_tiny_inputs(backend, storage):
    matrix = random_matrix(backend, storage, 24, 384)
    sizes = torch.tensor([[1e-30], [1e30], [0], [1e-9], [1e6], [1]], device=backend.device)
    for size in sizes:
        check_product(backend, storage, matrix, 1, size)
    check_product(backend, storage, matrix, 6, sizes)
    check_product(backend, storage, matrix, 24, sizes.repeat(4, 1))


@pytest.mark.parametrize("storage", COMPACT + GROUPED[:1], ids=str)
@pytest.mark.parametrize("tokens", [1, 12, 65, 256])
def test_inputs_whose_size_changes_along_the_row(backend, storage, tokens):
    matrix = random_matrix(backend, storage, 24, 4096)
    rising = torch.logspace(-12, 12, 4096, device=backend.device)
    for size in (rising, rising.flip(0)):
        check_product(backend, storage, matrix, tokens, size)


@pytest.mark.parametrize("storage", COMPACT + GROUPED[:1], ids=str)
def test_a_bad_token_does_not_spoil_the_others(backend, storage):
    matrix = random_matrix(backend, storage, 20, 160)
    x = torch.randn(4, 160, device=backend.device)
    x[1, 5], x[2, 9] = torch.nan, torch.inf
    out = multiply(backend, x, matrix)
    assert not out[1:3].isfinite().any()
    assert_product_with(out[::3], x[::3], matrix, tolerance_for(backend, storage))


@pytest.mark.parametrize("name", FORMATS + GROUPED[2:3])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_scale_of_nan_spoils_only_its_row(backend, name, tokens):
    """The quantizers give that scale to a group which held a NaN or an infinity."""
    scales = torch.ones(20, 2, device=backend.device)
    scales[3, 0] = scales[17, 1] = torch.nan
    matrix = coded_matrix(backend, name, torch.ones(20, 160, dtype=torch.int64, device=backend.device), scales)
    out = multiply(backend, torch.ones(tokens, 160, device=backend.device), matrix)
    torch.testing.assert_close(out.double(), matrix.weight.sum(1).expand(tokens, -1), equal_nan=True)


@pytest.mark.parametrize("storage", STORAGES + GROUPED[:1], ids=str)
@pytest.mark.parametrize("offset", [0, 1, 2, 4, 8])
def test_odd_addresses_and_16_bit_outputs(backend, storage, offset):
    matrix = random_matrix(backend, storage, 18, 256, torch.float32, offset)
    for tokens, dtype in zip((1, 3, 17), TYPES, strict=True):
        check_product(backend, storage, matrix, tokens)
        x = torch.randn(tokens * 256 + offset, device=backend.device)[offset:].view(tokens, 256)
        tolerance = max(torch.finfo(dtype).eps, tolerance_for(backend, storage))
        assert_product_with(multiply(backend, x, matrix, dtype), x, matrix, tolerance)


@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_outputs_round_to_nearest_even(backend, dtype):
    values = torch.arange(2**15, device=backend.device).short().view(dtype).float()
    halfway = (values[:-1] + values.diff() / 2).nan_to_num(65520.0, 1e38)
    near = torch.cat([halfway, halfway.nextafter(halfway * 2), -halfway.nextafter(halfway / 2)])[:, None]
    out = multiply(backend, near.new_ones(1, 1), Matrix(backend.op.matrix(near, None), near, None), dtype)
    assert torch.equal(out, near.t().to(dtype))


@pytest.mark.parametrize("storage", COMPACT + GROUPED[:1], ids=str)
@pytest.mark.parametrize("tokens", [9, 16, 33, 64])
def test_many_tokens_into_16_bits(backend, storage, tokens):
    """A GPU rounds such inputs and takes them in pairs. Neighbours differ in size, and one is no number."""
    dtype = torch.float16 if storage == torch.float16 else torch.bfloat16
    matrix = random_matrix(backend, storage, 150, 1056)
    sizes = torch.tensor([1, 4096, 16] if dtype == torch.float16 else [1e-30, 1e30, 1], device=backend.device)
    x = torch.randn(tokens, 1056, device=backend.device) * sizes.repeat(tokens)[:tokens, None]
    x[0, 700] = torch.nan
    out = multiply(backend, x, matrix, dtype)
    assert out[0].isnan().all()
    assert_product_with(out[1:], x[1:], matrix, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("storage", COMPACT + GROUPED[:1], ids=str)
def test_products_repeat_bit_for_bit(backend, storage):
    matrix = random_matrix(backend, storage, 40, 2048)
    for tokens in (1, 16):
        x = torch.randn(tokens, 2048, device=backend.device)
        first = multiply(backend, x, matrix)
        assert all(torch.equal(multiply(backend, x, matrix), first) for _ in range(5))
