"""`linear`, `add_norm` and `narrow` against float64."""

import pytest
import torch
from matrices import TYPES, assert_product, tolerance_for
from torch.nn import functional


def run_linear(backend, x, weight, bias, dtype=torch.float32):
    out = torch.full((*x.shape[:-1], weight.shape[0]), torch.nan, dtype=dtype, device=backend.device)
    backend.op.linear(x, weight, bias, out)
    return out


@pytest.mark.parametrize("dtype", TYPES)
def test_every_tail_length(backend, dtype):
    for columns in range(1, 68):
        rows, tokens = 1 + columns * 5 % 37, 1 + columns % 13
        x = torch.randn(tokens, columns, device=backend.device)
        weight = torch.randn(rows, columns, device=backend.device).to(dtype)
        bias = torch.randn(rows, device=backend.device).to(dtype)
        assert_product(run_linear(backend, x, weight, bias), x, weight, bias, tolerance_for(backend, dtype))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("rows", "columns"), [(4500, 768), (2200, 1024), (1100, 1600), (70, 4096), (33, 6408), (9, 2051)]
)
def test_model_sized_products(backend, dtype, rows, columns):
    weight = torch.randn(rows, columns, device=backend.device).to(dtype)
    for tokens in (1, 2, 4, 5, 8, 19):
        x = torch.randn(tokens, columns, device=backend.device)
        assert_product(run_linear(backend, x, weight, None), x, weight, None, tolerance_for(backend, dtype))


@pytest.mark.parametrize("tokens", [1, 3, 8])
@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e6, 1e30])
def test_inputs_beyond_the_range_of_float16(backend, tokens, size):
    x = torch.randn(tokens, 256, device=backend.device) * size
    weight = torch.randn(24, 256, device=backend.device).half()
    assert_product(run_linear(backend, x, weight, None), x, weight, None, 1e-5)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_bad_token_does_not_spoil_the_others(backend, dtype):
    x = torch.randn(4, 128, device=backend.device)
    x[1, 5], x[2, 9] = torch.nan, torch.inf
    weight = torch.randn(16, 128, device=backend.device).to(dtype)
    out = run_linear(backend, x, weight, None)
    assert not out[1:3].isfinite().any()
    assert_product(out[::3], x[::3], weight, None, tolerance_for(backend, dtype))


@pytest.mark.parametrize("dtype", TYPES)
def test_odd_offsets_and_16_bit_outputs(backend, dtype):
    for offset in (0, 1, 4):
        x = torch.randn(3 * 64 + offset, device=backend.device)[offset:].view(3, 64)
        weight = torch.randn(10 * 64 + offset, device=backend.device).to(dtype)[offset:].view(10, 64)
        out = run_linear(backend, x, weight, None, dtype)
        assert_product(out, x, weight, None, max(torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width", [1, 7, 64, 259, 1600])
def test_add_norm(backend, dtype, width):
    weight, bias = torch.randn(2, width, device=backend.device).to(dtype)
    # A mean far above the spread defeats a variance taken from the sum of squares.
    residual = torch.randn(5, width, device=backend.device) + 300
    delta = torch.randn(5, width, device=backend.device).to(dtype)
    added = residual + delta.float()
    out = torch.full_like(delta, torch.nan)
    backend.op.add_norm(backend.op.layer_norm(weight, bias, 1e-3), residual, delta, out)
    assert torch.equal(residual, added)
    expected = functional.layer_norm(added.double(), (width,), weight.double(), bias.double(), 1e-3)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=5e-4)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width", [1, 7, 64, 259, 2048])
def test_add_norm_with_an_rms_norm(backend, dtype, width):
    weight = torch.randn(width, device=backend.device).to(dtype)
    # The offset shows any centring, and the small rows the epsilon.
    sizes = torch.tensor([[0], [0.01], [1], [1e4]], device=backend.device)
    residual = (torch.randn(4, width, device=backend.device) + 2) * sizes
    for delta in (None, (residual / 3).to(dtype)):
        added = residual.clone() if delta is None else residual + delta.float()
        out = torch.full_like(residual, torch.nan, dtype=dtype)
        backend.op.add_norm(backend.op.rms_norm(weight, 1e-3), residual, delta, out)
        assert torch.equal(residual, added)
        expected = added.double() * (added.double().square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight
        torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


def run_narrow(backend, wide, dtype):
    copy = torch.ones_like(wide, dtype=dtype)
    inexact = torch.zeros((), dtype=torch.int32, device=backend.device)
    backend.op.narrow(wide, copy, inexact)
    return copy, bool(inexact)


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_narrow_keeps_every_16_bit_value(backend, dtype):
    values = torch.arange(-(2**15), 2**15, device=backend.device).short().view(dtype)
    values = values[~values.float().isnan()]
    copy, inexact = run_narrow(backend, values.float(), dtype)
    assert not inexact
    assert torch.equal(copy.view(torch.int16), values.view(torch.int16))


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_narrow_rounds_to_nearest_even(backend, dtype):
    values = torch.arange(2**15, device=backend.device).short().view(dtype).float()
    halfway = (values[:-1] + values.diff() / 2).nan_to_num(65520.0, 1e38)
    near = torch.cat([halfway, halfway.nextafter(halfway * 2), -halfway.nextafter(halfway / 2)])
    copy, inexact = run_narrow(backend, near, dtype)
    assert inexact
    assert torch.equal(copy, near.to(dtype))


@pytest.mark.parametrize("place", [0, 500, 1002])
def test_narrow_notices_one_inexact_value(backend, place):
    wide = torch.randn(1003, device=backend.device).half().float()
    wide[place] = 1 + 2**-20
    assert run_narrow(backend, wide, torch.float16)[1]


def test_linear_refuses_bad_arguments(backend):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=backend.device)

    square, out = ones(4, 4), ones(2, 3)
    for arguments, message in [
        ((ones(2, 5), ones(3, 4), None, out), "axis 1 of weight must have size 5"),
        ((ones(2, 4), ones(3, 4), ones(2), out), "axis 0 of bias must have size 3"),
        ((ones(5, 4), ones(3, 4), None, out), "as many rows"),
        ((ones(2, 4), ones(4, 3).t(), None, out), "weight must be contiguous"),
        ((ones(2, 4, dtype=torch.float64), ones(3, 4), None, out), "x must be float32, but is float64"),
        ((square, ones(4, 4), None, square), "out must not overlap x"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.op.linear(*arguments)
    assert out.eq(1).all()
