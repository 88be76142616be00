"""`quantize`: names, options and the kinds of tensor that it takes."""

import subprocess
import sys

import pytest
import torch
from quant_support import FORMATS, assert_same, every_format, noise

from opsmith.quant import quantize


def test_opsmith_imports_quant_and_torch_only_when_asked():
    code = "import opsmith, sys; assert 'torch' not in sys.modules; opsmith.quant.quantize"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("format", "symmetric", "bits", "group_size", "group_bytes"), FORMATS)
def test_each_format_has_its_size_and_precision(format, symmetric, bits, group_size, group_bytes, device):
    x = noise(2, 3, 301, dtype=torch.float16, device=device)
    q = quantize(x, format, symmetric=symmetric)
    row_bytes, groups = -(-301 * bits // 8), -(-301 // group_size)
    assert (q.format, q.symmetric, q.group_size) == (format, symmetric, group_size)
    assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
    assert (q.codes.dtype, q.codes.shape, q.scales.shape) == (torch.uint8, (2, 3, row_bytes), (2, 3, groups))
    assert q.offsets is None if symmetric else q.offsets.shape == q.scales.shape
    assert (q.tensor_scale is not None) == (format == "nvfp4")
    assert q.nbytes == 6 * (row_bytes + groups * group_bytes) + 4 * (format == "nvfp4")
    y = q.dequantize()
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert 0 < (y - x).float().norm() / x.float().norm() < {4: 0.15, 6: 0.07, 8: 0.07, 12: 0.003}[bits]


@pytest.mark.parametrize(("format", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_fp8_codes_are_torchs(format, dtype):
    x = noise(2, 3, 40)
    q = quantize(x, format, 8)
    assert torch.equal(q.codes.view(dtype).float(), (x / q.scales.repeat_interleave(8, -1)).to(dtype).float())


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxfp6_e3m2", "mxfp4_e2m1"])
def test_long_mx_names_mean_the_same(name):
    assert_same(quantize(noise(70), name, 32), quantize(noise(70), name[:5]))


@every_format
@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (5, 0), (2, 0, 3)])
def test_no_axes_and_no_elements(format, symmetric, shape, device):
    x = torch.full(shape, 1.5, device=device)
    torch.testing.assert_close(quantize(x, format, symmetric=symmetric).dequantize(), x)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_parameters_and_graphs_are_taken_as_values(format, device):
    x = noise(4, 50, device=device)
    parameter = torch.nn.Parameter(x.clone())
    for given in (parameter, parameter * 1, x.T.contiguous().T):
        q = quantize(given, format)
        assert_same(q, quantize(x, format))
        assert not q.scales.requires_grad and not q.dequantize().requires_grad
    with torch.inference_mode():
        made_there = quantize(x * 1, format)
    assert torch.equal(made_there.dequantize(), q.dequantize())


def test_torchs_defaults_do_not_matter():
    x = noise(3, 40)
    want = quantize(x, "nvfp4", tensor_scale=0.01).dequantize()[1:]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            quantize(x, "int4", symmetric=False, stochastic=True)
            q = quantize(x, "nvfp4", tensor_scale=0.01)
            assert torch.equal(q.dequantize(rows=[1, 2]), want) and torch.equal(q.dequantize(rows=slice(1, 3)), want)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_seed_alone_rounds_stochastically(device):
    x = noise(500, device=device)
    assert_same(quantize(x, "int4", seed=0), quantize(x, "int4", stochastic=True, seed=0))
    for other in (None, 2**63 - 1):
        assert not torch.equal(quantize(x, "int4", seed=0).codes, quantize(x, "int4", seed=other).codes)


def test_torchs_generator_gives_the_seed_and_only_when_asked(device):
    x = noise(500, device=device)
    torch.manual_seed(1)
    first, second = (quantize(x, "int4", stochastic=True) for _ in range(2))
    assert not torch.equal(first.codes, second.codes)
    torch.manual_seed(1)
    quantize(x, "int4")
    assert_same(quantize(x, "int4", stochastic=True), first)


def test_a_tensor_scale_is_used_and_copied(device):
    x = noise(4, 64, device=device)
    found = quantize(x, "nvfp4")
    torch.testing.assert_close(found.tensor_scale, x.abs().max() / (448 * 6))
    for given in (found.tensor_scale.item(), found.tensor_scale.cpu(), found.tensor_scale.double().reshape(1)):
        assert_same(quantize(x, "nvfp4", tensor_scale=given), found)
    running = found.tensor_scale * 2
    q = quantize(x, "nvfp4", tensor_scale=running)
    running.zero_()
    assert q.tensor_scale == found.tensor_scale * 2
    # Halving an E4M3 number takes one from its exponent.
    assert torch.equal(q.scales, found.scales - 8)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"format": "fp8"}, ValueError, "(?s)no format 'fp8'.*fp8_e4m3, .*mxfp4, .*nvfp4, int8, int4"),
        ({"format": torch.int8}, ValueError, "no format torch.int8"),
        ({"format": "fp8_e4m3", "symmetric": False}, ValueError, "always symmetric"),
        ({"format": "mxfp4", "group_size": 128}, ValueError, "always has groups of 32"),
        ({"format": "nvfp4", "group_size": 32}, ValueError, "always has groups of 16"),
        ({"group_size": 0}, ValueError, "group_size is 0"),
        ({"group_size": 32.0}, TypeError, "must be an integer"),
        ({"group_size": True}, TypeError, "must be an integer"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"seed": 2**63}, ValueError, "seed is"),
        ({"tensor_scale": 1.0}, ValueError, "int8 has no tensor scale"),
        ({"format": "nvfp4", "tensor_scale": -1.0}, ValueError, "finite and not negative"),
        ({"format": "nvfp4", "tensor_scale": torch.tensor(torch.nan)}, ValueError, "finite and not negative"),
        ({"format": "nvfp4", "tensor_scale": torch.ones(2)}, ValueError, "has 2 elements"),
        ({"format": "nvfp4", "tensor_scale": "1"}, TypeError, "a number or a tensor"),
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": torch.ones(4, dtype=torch.float64)}, TypeError, "torch.float64, and must be torch.float32"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        quantize(**{"x": torch.ones(4), "format": "int8", **options})


@pytest.mark.parametrize("format", ["fp6_e3m2", "nvfp4", "int4"])
def test_torch_allocates_the_results_and_nothing_else(format):
    x = noise(64, 8, 256, dtype=torch.bfloat16).transpose(0, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        q = quantize(x, format)
        y = q.dequantize()
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == q.nbytes + y.nbytes
