"""What is particular to the CPU's integer kernels. The other tests of products hold them to `input_rounding`."""

import input_rounding
import instruction_sets
import pytest
import torch
from matrices import GROUPED, check_product, coded_matrix, group_of, multiply, random_matrix, values_of
from transformer import LLAMA, Model

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.parametrize("backend", instruction_sets.COMPILED[1:], indirect=True),
]
NAMES = ["int8", "int4", *GROUPED]
gemv_and_gemm = pytest.mark.parametrize("tokens", [2, 37])


def with_outliers(tokens, columns, share=0.01):
    return torch.where(torch.rand(tokens, columns) < share, 1000.0, 1.0)


@gemv_and_gemm
@pytest.mark.parametrize("name", ["int8", "int4/32"])
def test_no_input_is_off_by_more_than_the_docs_say(backend, name, tokens):
    """An identity matrix shows the inputs as the kernels see them."""
    size = min(group_of(name), 64)
    identity = coded_matrix(backend, name, torch.eye(384, dtype=torch.int64), torch.ones(384, 384 // group_of(name)))
    x = torch.randn(tokens, 384) * with_outliers(tokens, 384)
    errors, sizes = (each.abs().unflatten(1, (-1, size)) for each in (multiply(backend, x, identity) - x, x))
    largest = sizes.amax(-1)
    bounds = torch.where(largest > (12 if name == "int8" else 16) * sizes.mean(-1), largest / 254**2, largest / 254)
    float32_error = 2**-21 * 128 * sizes.sum((1, 2))[:, None]
    assert (errors.amax(-1) <= bounds + float32_error).all()
    assert (errors.amax(-1) > bounds / 2).any() == input_rounding.is_in_force("cpu")


@gemv_and_gemm
@pytest.mark.parametrize("name", NAMES)
def test_blocks_with_outliers(backend, name, tokens):
    for columns in (50, 576, 2300):
        matrix = random_matrix(backend, name, 35, columns, torch.float32)
        every_block = torch.where(torch.arange(columns) % 32 == 7, 1e5, 1.0)
        for size in (with_outliers(tokens, columns), every_block):
            check_product(backend, name, matrix, tokens, size)


@gemv_and_gemm
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_largest_products_do_not_overflow(backend, name, tokens):
    values = values_of(name)
    codes = torch.stack([values.argmin(), values.argmax()])[:, None].repeat(1, 256)
    matrix = coded_matrix(backend, name, codes, torch.ones(2, 2))
    x = torch.tensor([[127.0], [-127.0]]).repeat(tokens, 256)[:tokens]
    assert torch.equal(multiply(backend, x, matrix).double(), matrix(x.double()))


@gemv_and_gemm
@pytest.mark.parametrize("name", ["int8", "int4_zero_point/64"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_no_number_stays_so_even_beside_weights_of_zero(backend, name, tokens, bad):
    codes, scales = torch.zeros(5, 200, dtype=torch.int64), torch.zeros(5, -(-200 // group_of(name)))
    matrix = coded_matrix(backend, name, codes, scales)
    for column in (0, 77, 199):
        x = torch.randn(tokens, 200)
        x[1, column] = bad
        out = multiply(backend, x, matrix)
        assert out[1].isnan().all() and out.count_nonzero() == 5


@pytest.mark.parametrize("name", ["int8", "int4_zero_point/64"])
def test_neither_threads_nor_other_tokens_change_a_token(backend, set_num_threads, name):
    """The matrix is large enough for threads to take slices from one another."""
    matrix = random_matrix(backend, name, 2003, 1024)
    x = torch.randn(50, 1024) * with_outliers(50, 1024, 0.002)
    few, many = multiply(backend, x[:2], matrix), multiply(backend, x, matrix)
    for threads in (2, 7):
        set_num_threads(threads)
        assert torch.equal(multiply(backend, x[1:2], matrix), few[1:])
        assert torch.equal(multiply(backend, x[21:41], matrix), many[21:41])


def test_slices_of_several_matrices_and_of_gates(backend, set_num_threads):
    set_num_threads(3)
    Model(backend, 16, 64, "int8", key_heads=2, inner=850, layers=1, **LLAMA).check_random(1, 1, 3)
