"""DeepSpeed's `fp_quantizer` functions, against its layout and against bytes that its own kernels wrote.

The recording is of DeepSpeed's last kernels before 0.19, on a Hopper GPU: 16 groups of 128 bfloat16 values.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch

from opsmith.quant import deepspeed_fp_quantizer as module

with np.load(Path(__file__).parents[2] / "data" / "deepspeed_fp_quantizer.npz") as archive:
    RECORDED = {name: torch.from_numpy(archive[name]) for name in archive}
RECORDED_INPUT = RECORDED["input_bf16_bits"].view(torch.bfloat16)


@dataclass
class Format:
    bits: int
    # As DeepSpeed's Python passes it.
    mantissa: int
    true_mantissa: int

    def __str__(self):
        return f"fp{self.bits}_m{self.mantissa}"

    @property
    def fields(self):
        return self.mantissa, self.bits - self.mantissa - 1

    @cached_property
    def values(self):
        steps, exponents = 2**self.true_mantissa, 2 ** (self.bits - 1 - self.true_mantissa)
        bias = exponents // 2 - 1
        return np.array(
            [s * 2.0 ** (e - bias) * (1 + m / steps) for s in (1, -1) for e in range(exponents) for m in range(steps)]
        )

    def allocate(self, groups, group_size, device):
        return torch.ones(groups, group_size * self.bits // 8 + 4, dtype=torch.uint8, device=device)

    def quantize(self, x, group_size, stochastic=False):
        out = self.allocate(x.numel() // group_size, group_size, x.device)
        assert module.quantize(out, x, group_size, stochastic, self.bits, self.mantissa) is out
        return out

    def dequantize(self, packed, like, group_size):
        out = torch.full(like.shape, torch.nan, dtype=like.dtype, device=packed.device)
        module.dequantize(out, packed, group_size, *self.fields)
        return out

    def split(self, packed):
        """The value of each code, and the scales."""
        rows = packed.cpu().numpy()
        stream = np.unpackbits(rows[:, :-4], axis=1, bitorder="little").reshape(len(rows), -1, self.bits)
        return self.values[stream @ 2 ** np.arange(self.bits)], rows[:, -4:].copy().view("<f4")


FORMATS = [Format(8, 3, 3), Format(8, 2, 2), Format(6, 2, 2), Format(4, 1, 1), Format(12, 4, 7)]
FP8 = FORMATS[0]
every_format = pytest.mark.parametrize("fmt", FORMATS, ids=str)


def random_values(shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def assert_nearest(fmt, packed, x):
    values, scales = fmt.split(packed)
    groups = x.float().cpu().numpy().reshape(values.shape)
    assert np.array_equal(scales, np.abs(groups).max(axis=1, keepdims=True) / np.float32(fmt.values.max()))
    quotients = groups / scales
    least = [np.abs(fmt.values - quotient).min() for quotient in quotients.flat]
    assert np.array_equal(np.abs(values - quotients).ravel(), least)


@every_format
def test_recorded_bytes_decode_bit_for_bit(device, fmt):
    decoded = fmt.dequantize(RECORDED[f"{fmt}_packed"].to(device), RECORDED_INPUT, 128)
    assert torch.equal(decoded.cpu().view(torch.int16), RECORDED[f"{fmt}_dequantized_bf16_bits"])


@every_format
def test_encoding_gives_the_nearest_value(device, fmt):
    packed = fmt.quantize(RECORDED_INPUT.to(device), 128)
    assert_nearest(fmt, packed, RECORDED_INPUT)
    zeros = fmt.split(packed)[0][RECORDED_INPUT.float().numpy() == 0]
    assert zeros.tolist() == [np.abs(fmt.values).min()] * 35


@every_format
def test_encoding_agrees_with_deepspeed_but_for_its_faults(device, fmt):
    ours, scales = fmt.split(fmt.quantize(RECORDED_INPUT.to(device), 128))
    theirs, their_scales = fmt.split(RECORDED[f"{fmt}_packed"])
    # It divides with fast math.
    assert np.abs(scales.view(np.int32) - their_scales.view(np.int32)).max() <= 1
    x = RECORDED_INPUT.float().numpy()
    quotients = x.astype(np.float64) / scales
    excused = np.abs(quotients) < 2 * np.abs(fmt.values).min()  # It never writes an exponent of 0.
    excused |= np.isclose(quotients, (ours + theirs) / 2, rtol=1e-6, atol=0) & (ours != theirs)  # Near a tie.
    if fmt.bits == 12:
        excused[:, 1:] |= x[:, :-1] == 0
    assert np.array_equal(ours[~excused], theirs[~excused])
    assert excused.mean() < (0.5 if fmt.bits == 4 else 0.15)


@every_format
@pytest.mark.parametrize(("groups", "group_size"), [(1, 4), (3, 100), (9, 512), (2, 2048)])
def test_deepspeeds_limits_on_groups_and_types_do_not_apply(device, fmt, groups, group_size):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = random_values((group_size, groups), device, dtype).t()
        packed = fmt.quantize(x, group_size)
        assert_nearest(fmt, packed, x)
        values, scales = fmt.split(packed)
        expected = torch.from_numpy(values.astype(np.float32) * scales).to(dtype)
        assert torch.equal(fmt.dequantize(packed, x, group_size).cpu(), expected)


def test_zeros_parameters_and_empty_tensors(device):
    for shape in [(2, 64), (0, 64)]:
        x = torch.nn.Parameter(torch.zeros(shape, device=device))
        assert torch.equal(FP8.dequantize(FP8.quantize(x, 64), x, 64), x)


@every_format
@pytest.mark.parametrize("count", [384, 300, 40])
def test_a_short_last_group_is_kept(device, fmt, count):
    x = random_values(count, device)
    packed = module.empty_rows(x, 128, fmt.bits, fmt.mantissa).fill_(1)
    module.quantize(packed, x, 128, False, fmt.bits, fmt.mantissa)
    padded = torch.cat([x, x.new_zeros(-count % 128)])
    assert_nearest(fmt, packed, padded)
    assert torch.equal(fmt.dequantize(packed, x, 128), fmt.dequantize(packed, padded, 128)[:count])


def test_stochastic_rounding_is_unbiased_and_follows_torchs_seed(device):
    x = torch.tensor([480.0, 33, -35, 1.03125], device=device).repeat(10_000, 1)
    torch.manual_seed(1)
    first, second = FP8.quantize(x, 4, True), FP8.quantize(x, 4, True)
    torch.manual_seed(1)
    assert torch.equal(FP8.quantize(x, 4, True), first)
    assert not torch.equal(second, first)
    assert torch.allclose(FP8.dequantize(first, x, 4).mean(0), x[0], rtol=3e-3, atol=0)


def select(fmt, packed, indexes, shape):
    out = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=packed.device)
    module.selective_dequantize(out, packed, indexes, 128, *fmt.fields)
    return out


@every_format
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_selective_dequantize(device, fmt, dtype):
    expected = RECORDED[f"{fmt}_dequantized_bf16_bits"].view(4, 8, 64)
    for indexes in ([2], [3, 0, 3, 1, 2], []):
        chosen = torch.tensor(indexes, dtype=dtype, device=device)
        found = select(fmt, RECORDED[f"{fmt}_packed"].to(device), chosen, (len(indexes), 8, 64))
        assert torch.equal(found.cpu().view(torch.int16), expected[indexes])


@pytest.mark.gpu
def test_selective_dequantize_in_a_graph():
    packed, indexes = RECORDED["fp8_m3_packed"].cuda(), torch.tensor([0, 1], dtype=torch.int32, device="cuda")
    expected = select(FP8, packed, indexes, (2, 8, 64))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = select(FP8, packed, indexes, (2, 8, 64))
    indexes.copy_(torch.tensor([1, 4]))
    graph.replay()
    assert torch.equal(out[0], expected[1])
    assert out[1].isnan().all()


@every_format
def test_get_scales(device, fmt):
    packed = fmt.quantize(random_values((5, 12), device), 12)
    apart = packed[:, -4:].contiguous()
    for scale_bytes in (apart, packed[:, -4:]):
        assert np.array_equal(module.get_scales(scale_bytes, 5).cpu(), fmt.split(packed)[1])
    assert module.get_scales(apart, 5).data_ptr() == apart.data_ptr()
    assert module.CUDA_IMPL is True


def test_wrong_indexes(device):
    packed = RECORDED["fp8_m3_packed"].to(device)
    for wrong in (4, -1, 2**62):
        with pytest.raises(IndexError, match=f"index {wrong} .* 4 slices"):
            select(FP8, packed, torch.tensor([0, wrong], device=device), (2, 8, 64))
    indexes = torch.tensor([0, 1], device=device)
    for wrong in (indexes.float(), indexes[None]):
        with pytest.raises(ValueError, match="int32 or int64 vector"):
            select(FP8, packed, wrong, (2, 8, 64))
    for chosen, shape in [(indexes, (2, 3, 64)), (indexes, (2, 3, 128)), (indexes, (0, 128)), (indexes[:0], (1, 128))]:
        with pytest.raises(ValueError, match="one slice for each index"):
            select(FP8, packed, chosen, shape)


def test_wrong_sizes_and_formats_write_nothing(device):
    x, packed = random_values((4, 64), device), FP8.allocate(4, 64, device)
    original = x.clone()
    for words, rows, group_size, bits, mantissa in [
        ("need 4 packed rows, but there are 3", packed[:3], 64, 8, 3),
        ("rows of 36 bytes", packed, 32, 8, 3),
        ("rows of 52 bytes", packed, 64, 6, 2),
        ("rows of 68 bytes", packed.view(-1)[:-1], 64, 8, 3),
        ("contiguous bytes", packed.float(), 64, 8, 3),
        ("contiguous bytes", packed.t().contiguous().t(), 64, 8, 3),
        ("whole bytes", packed, 0, 8, 3),
        ("whole bytes", packed, 2, 6, 2),
        (r"no format has 8 bits with a mantissa of 4\n.*\(8, 3\)", packed, 64, 8, 4),
    ]:
        with pytest.raises(ValueError, match=words):
            module.quantize(rows, x, group_size, False, bits, mantissa)
        with pytest.raises(ValueError, match=words):
            module.dequantize(x, rows, group_size, mantissa, bits - mantissa - 1)
    with pytest.raises(ValueError, match="must be contiguous"):
        module.dequantize(x.t(), packed, 64, *FP8.fields)
    with pytest.raises(ValueError, match="float64"):
        module.quantize(packed, x.double(), 64, False, 8, 3)
    assert (packed == 1).all()
    assert torch.equal(x, original)


def test_wrong_scales():
    packed = FP8.allocate(4, 64, "cpu")
    for scale_bytes, groups in [(packed, 5), (packed, -1), (packed[:, :3], 4), (packed[0], 1), (packed.half(), 4)]:
        with pytest.raises(ValueError, match=f"{groups} groups need"):
            module.get_scales(scale_bytes, groups)
    with pytest.raises(TypeError, match="return_meta_tensor"):
        module.get_scales(None, 4)
