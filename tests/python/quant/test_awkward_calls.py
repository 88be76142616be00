"""Shared buffers, extreme scales and unusual indexes."""

import numpy as np
import pytest
import torch

from opsmith.quant import QuantizedTensor, quantize
from opsmith.quant.formats import load_op


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_values_at_an_odd_byte_as_in_a_mapped_file(format):
    values = torch.linspace(-3, 3, 256)
    mapped = torch.frombuffer(bytearray(b"{" + values.numpy().tobytes()), dtype=torch.float32, offset=1)
    assert torch.equal(quantize(mapped, format).dequantize(), quantize(values, format).dequantize())


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_an_output_over_the_rows_or_the_codes_is_refused(format, device):
    q = quantize(torch.ones(4, 4, device=device), format)
    buffer = torch.zeros(8, dtype=torch.int64, device=device)
    out = buffer.view(torch.float32).view(4, 4)
    with pytest.raises(ValueError, match="out must not share memory with rows"):
        q.dequantize(rows=buffer[:4], out=out)
    inside = QuantizedTensor(
        buffer.view(torch.uint8)[-16:].view(4, 4), q.scales, format=format, shape=(4, 4), dtype=q.dtype
    )
    with pytest.raises(ValueError, match="out must not share memory with codes"):
        inside.dequantize(out=out)
    assert not buffer.any()


@pytest.mark.parametrize("columns", [16, 24])
def test_a_value_far_above_the_tensor_scale_saturates_with_its_sign(columns, device):
    x = torch.tensor([-1e30, 1e30], device=device).repeat(columns // 2)
    assert quantize(x, "nvfp4", tensor_scale=1e-12).codes.unique().tolist() == [0x7F]


def test_unusual_indexes_select_as_they_would_from_the_values():
    q = quantize(torch.arange(12.0).view(3, 4), "int8")
    values = q.dequantize()
    assert torch.equal(q.dequantize(rows=np.arange(3)[::-1]), values.flip(0))
    assert torch.equal(q.dequantize(rows=slice(1, None, 2**63 - 1)), values[1:2])
    with pytest.raises(IndexError):
        q.dequantize(rows=2**70)


def test_torch_reads_back_what_it_saved(tmp_path):
    q = quantize(torch.arange(12.0).view(3, 4), "int4", symmetric=False)
    torch.save({"weight": q}, tmp_path / "file.pt")
    assert torch.equal(torch.load(tmp_path / "file.pt")["weight"].dequantize(), q.dequantize())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("columns", [64, 19])
def test_no_tensor_scale_makes_a_finite_value_infinite(dtype, seed, columns, device):
    largest = torch.finfo(dtype).max
    x = (torch.linspace(-1, 1, 4 * columns, dtype=torch.float64).view(4, -1) * largest).to(device, dtype)
    for excess in torch.logspace(0, 3, 60).tolist():
        decoded = quantize(x, "nvfp4", seed=seed, tensor_scale=largest / (448 * 6) * excess).dequantize()
        assert decoded.isfinite().all()
        assert (decoded.double() - x.double()).abs().max() < 0.4 * largest


@pytest.mark.parametrize("bad", [-1.0, torch.inf, torch.nan])
def test_the_op_answers_a_bad_tensor_scale_with_nan(bad, device):
    """`quantize` cannot check one that is on a GPU without waiting for it."""
    x, scale = torch.ones(2, 32, device=device), torch.tensor(bad, device=device)
    if device == "cuda":
        assert quantize(x, "nvfp4", tensor_scale=scale).dequantize().isnan().all()
    q = quantize(x, "nvfp4")
    load_op("fp_quantizer").encode("nvfp4", x, 16, q.codes, q.scales, scale, -1)
    assert q.dequantize().isnan().all()
