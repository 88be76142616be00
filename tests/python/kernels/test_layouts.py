"""`multiply` by float matrices, row-major and column-major, against float64."""

import pytest
import torch
from matrices import TYPES, Matrix, assert_product, check_product, multiply, random_matrix, shifted, tolerance_for

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.parametrize("dtype", TYPES, ids=str)]
either_layout = pytest.mark.parametrize("column_major", [False, True], ids=["rows", "columns"])


@either_layout
def test_every_tail_length(backend, dtype, column_major):
    for length in range(1, 68):
        for shape in [(length, 1 + length * 5 % 37), (1 + length * 5 % 37, length)]:
            matrix = random_matrix(backend, dtype, *shape, dtype, column_major=column_major)
            check_product(backend, dtype, matrix, 1 + length % 13)


@either_layout
@pytest.mark.parametrize(("rows", "columns"), [(4700, 200), (768, 768), (200, 1600), (70, 4096), (33, 6408), (9, 2051)])
def test_model_sized_products(backend, dtype, column_major, rows, columns):
    matrix = random_matrix(backend, dtype, rows, columns, column_major=column_major)
    for tokens in (1, 2, 4, 5, 8, 19, 32, 33, 64):
        check_product(backend, dtype, matrix, tokens)


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_column_major_at_odd_addresses_into_16_bits(backend, dtype, offset):
    matrix = random_matrix(backend, dtype, 120, 300, dtype, offset, column_major=True)
    for tokens in (1, 3, 17):
        x = shifted(torch.randn(tokens, 300, device=backend.device), offset)
        tolerance = max(torch.finfo(dtype).eps, 1e-5)
        assert_product(multiply(backend, x, matrix, dtype), x, matrix.weight, matrix.bias, tolerance)


@either_layout
def test_weights_and_biases_at_odd_bytes(backend, dtype, column_major):
    if backend.device != "cpu":
        pytest.skip("only files are mapped at such addresses")

    def at_an_odd_byte(*shape):
        values = torch.randn(shape).to(dtype).view(torch.uint8).numpy().tobytes()
        return torch.frombuffer(bytearray(b"{" + values), dtype=dtype, offset=1).view(shape)

    weight, bias = at_an_odd_byte(301, 123).t() if column_major else at_an_odd_byte(123, 301), at_an_odd_byte(123)
    for tokens in (1, 3, 17):
        check_product(backend, dtype, Matrix(backend.op.matrix(weight, bias), weight.clone(), bias.clone()), tokens)


@either_layout
def test_a_bad_token_or_weight_spoils_only_its_own_outputs(backend, dtype, column_major):
    """NaN lies on both sides of the weights too."""
    memory = torch.randn(32 + 21 * 203 + 32, device=backend.device).to(dtype)
    memory[:32] = memory[-32:] = torch.nan
    weight = memory[32:-32].view(203, 21).t() if column_major else memory[32:-32].view(21, 203)
    weight[0, 7] = torch.inf
    x = torch.randn(4, 203, device=backend.device)
    x[1, 0], x[2, 202] = torch.nan, torch.inf
    out = multiply(backend, x, Matrix(backend.op.matrix(weight, None), weight, None))
    assert not out[1:3].isfinite().any() and not out[:, 0].isfinite().any()
    assert_product(out[::3, 1:], x[::3], weight[1:], None, tolerance_for(backend, dtype))


@either_layout
def test_an_edit_of_the_weight_is_seen_at_once(backend, dtype, column_major):
    stored = torch.zeros(32, 32, dtype=dtype, device=backend.device)
    weight = stored.t() if column_major else stored
    matrix = Matrix(backend.op.matrix(weight, None), weight, None)
    stored.normal_()
    check_product(backend, dtype, matrix, 2)
