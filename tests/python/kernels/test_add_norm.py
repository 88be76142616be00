"""`add_norm` and `narrow` against float64."""

import pytest
import torch
from matrices import TYPES
from torch.nn import functional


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
