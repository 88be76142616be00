"""`add_norm` against float64."""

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
