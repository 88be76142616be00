"""DeepSpeed's integer layouts, against bytes that its kernels wrote and against NumPy.

Every back end must match the one reference bit for bit, and so they match each other.
"""

from pathlib import Path

import instruction_sets
import numpy as np
import pytest
import torch

from opsmith.quant import deepspeed_quantizer as ds

# Recorded from DeepSpeed 0.19.6 on a Hopper GPU: 16 groups of 256 values.
GOLDEN = np.load(Path(__file__).parents[2] / "data" / "deepspeed_int_quantizer.npz")
TYPES = [torch.float16, torch.bfloat16, torch.float32]
f32 = np.float32

each_coding = pytest.mark.parametrize(
    ("bits", "kind"), [(bits, kind) for bits in (4, 8) for kind in ds.QuantizationType]
)


@pytest.fixture(params=[*instruction_sets.COMPILED, pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """On one thread, since many small operations leave torch's threads waiting for each other on a busy machine."""
    if request.param != "cuda":
        instruction_sets.choose(monkeypatch, request.param)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ds._op.cache_clear()
    yield "cuda" if request.param == "cuda" else "cpu"
    ds._op.cache_clear()
    torch.set_num_threads(threads)


def array(tensor):
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def assert_same(tensor, expected):
    """Zeros must agree in sign. NaNs need not in payload."""
    found = array(tensor).ravel()
    if tensor.is_floating_point():
        expected = array(torch.from_numpy(np.asarray(expected, f32)).to(tensor.dtype))
        found, expected = (np.where(np.isnan(each), f32("nan"), each).view(np.uint32) for each in (found, expected))
    np.testing.assert_array_equal(found, expected.ravel())


def golden(name, device):
    return torch.from_numpy(GOLDEN[name]).to(device)


def unpack(packed, bits):
    packed = packed.ravel()
    return packed.astype(int) if bits == 8 else np.stack([packed >> 4, packed << 4 >> 4], -1).ravel().astype(int)


def fused(codes, step, addend):
    """The product is exact in float64. The sum is rounded to odd, so that rounding it again does no harm."""
    product, addend = codes * step.astype(np.float64), np.asarray(addend, np.float64)
    total = product + addend
    lost = (product - (total - (total - product))) + (addend - (total - product))
    to_move = (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(to_move, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(f32)


def encode(groups, bits, kind):
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    offset = (high + low) / 2 if kind == ds.Asymmetric else np.zeros_like(low)
    width = high - low if kind == ds.Asymmetric else 2 * np.abs(groups).max(1, keepdims=True)
    scale = f32(2**bits) / np.where(width == 0, f32(2**bits), width)
    codes = np.rint((groups - offset) * scale).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(int)
    return codes, np.hstack([1 / scale, offset])[:, : 1 + kind]


def decode(codes, params):
    return fused(codes.reshape(len(params), -1), params[:, :1], params[:, 1:] if params.shape[1] == 2 else -0.0)


def summed(codes, params, parts):
    params = np.repeat(params, codes.size // len(params), 0).reshape(parts, -1, params.shape[1])
    total = offsets = f32(0)
    for part, of_part in zip(codes.reshape(parts, -1), params, strict=True):
        total = fused(part, of_part[:, 0], total)
        offsets = offsets + of_part[:, 1:].sum(1)
    return total + offsets


def summed_in_float16(codes, params, parts):
    return sum(decode(codes, params).astype(np.float16).reshape(parts, -1), np.float16(0)).astype(f32)


def assert_encodes(outputs, groups, bits, kind):
    codes, params = encode(groups, bits, kind)
    assert (outputs[0].dtype, outputs[1].dtype, outputs[1].shape) == (torch.int8, torch.float32, params.shape)
    assert_same(outputs[1], params)
    np.testing.assert_array_equal(unpack(array(outputs[0]), bits), codes.ravel())
    return decode(codes, params)


def sample(groups, length, device, dtype=torch.float16):
    """Groups of unlike sizes and centres. The first is zeros and the second a constant."""
    x = (torch.randn(groups, length) + 2 * torch.randn(groups, 1)) * 10 ** (4 * torch.rand(groups, 1) - 3)
    if groups > 2:
        x[0], x[1] = 0, -0.3
    return x.to(device, dtype)


def unaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def swizzled(groups, pipeline, nodes, devices):
    return groups.reshape(nodes, devices, pipeline, -1).transpose(2, 1, 0, 3).reshape(groups.shape)


def assert_near_golden(outputs, name, bits, params_tolerance, share_of_codes):
    codes, params = GOLDEN[f"{name}_packed"], GOLDEN[f"{name}_params"]
    assert (outputs[0].shape, outputs[1].shape) == (codes.shape, params.shape)
    np.testing.assert_allclose(array(outputs[1]), params, rtol=params_tolerance)
    difference = np.abs(unpack(array(outputs[0]), bits) - unpack(codes, bits))
    assert difference.max() <= 1
    assert difference.mean() <= share_of_codes


@each_coding
def test_golden_quantize_and_dequantize(device, bits, kind):
    name = f"int{bits}_{kind.name.lower()}"
    decoded = ds.dequantize(golden(f"{name}_packed", device), golden(f"{name}_params", device), 16, bits, kind)
    assert (decoded.dtype, decoded.shape) == (torch.float16, (16, 256))
    assert_same(decoded, GOLDEN[f"{name}_dequantized"])
    assert_near_golden(ds.quantize(golden("input_f16", device), 16, bits, kind), name, bits, 3e-7, 0.002)


@pytest.mark.parametrize("bits", [4, 8])
def test_golden_swizzle_and_reduction(device, bits):
    name = f"int{bits}_swizzle_nodes2_devices4"
    outputs = ds.swizzle_quant(golden("input_f16", device), 16, bits, ds.Symmetric, 1, 2, 4)
    assert_near_golden(outputs, name, bits, 3e-7, 0.002)
    inputs = golden(f"{name}_packed", device), golden(f"{name}_params", device)
    outputs = ds.quantized_reduction(*inputs, 16, 4, bits, ds.Symmetric, 4)
    # DeepSpeed sums in float16, whose last place is up to an eighth of an 8-bit step.
    assert_near_golden(outputs, f"int{bits}_reduced_in16_out4_devices4", bits, 1e-3, 0.05 if bits == 8 else 0.005)


# On a GPU: teams of one thread, part of a warp, one warp, several and the most; then lengths that no team takes.
@each_coding
@pytest.mark.parametrize("length", [8, 72, 1024, 2056, 8000, 24576, 2, 250, 24584])
def test_quantize_and_dequantize(device, bits, kind, length):
    for dtype in TYPES:
        groups = 300 if length < 100 else 5
        x = sample(groups, length, device, dtype)
        outputs = ds.quantize(x, groups, bits, kind)
        assert outputs[0].shape == (groups, length * bits // 8)
        expected = assert_encodes(outputs, array(x), bits, kind)
        assert_same(ds.dequantize(*outputs, groups, bits, kind), expected)
        assert_same(ds.dequantize_fp32(*outputs, groups, bits, kind), expected)


def test_more_groups_than_blocks_and_of_odd_length(device):
    x = sample(70_000, 17, device)
    outputs = ds.quantize(x, 70_000, 8, ds.Asymmetric)
    expected = assert_encodes(outputs, array(x), 8, ds.Asymmetric)
    assert_same(ds.dequantize(*outputs, 70_000, 8, ds.Asymmetric), expected)


def test_threads_share_the_work_out(device):
    torch.set_num_threads(3)
    x = sample(22, 9002, device)
    codes, params = ds.swizzle_quant(x, 22, 4, ds.Symmetric, 1, 2, 11)
    expected = assert_encodes((codes, params), swizzled(array(x), 1, 2, 11), 4, ds.Symmetric)
    assert_same(ds.dequantize(codes, params, 22, 4, ds.Symmetric), expected)
    total = summed(unpack(array(codes), 4), array(params), 2).reshape(11, -1)
    assert_encodes(ds.quantized_reduction(codes, params, 22, 11, 4, ds.Symmetric, 2), total, 4, ds.Symmetric)
    one_by_one = torch.stack([ds.ds_quantize_fp16(group.clone(), 1, 4) for group in x])
    assert_same(ds.ds_quantize_fp16(x, 22, 4), array(one_by_one))


def test_ties_go_to_even_and_the_even_value_is_in_the_high_nibble(device):
    x = torch.tensor([-8, 8, 0.5, 1.5, 2.5, -0.5, -1.5, 6.5], device=device)
    codes, params = ds.quantize(x, 1, 4, ds.Symmetric)
    assert (array(codes).tobytes().hex(), params.tolist()) == ("870220e6", [[1.0]])


def assert_feedback(outputs, error, before, values, bits, kind):
    """On float16 tensors, the sum and what it decodes as are float16, as in DeepSpeed."""
    precision = np.float16 if error.dtype == torch.float16 else f32
    values = (values + before).astype(precision).astype(f32)
    decoded = assert_encodes(outputs, values, bits, kind).astype(precision).astype(f32)
    assert_same(error, f32(0.8) * before + (1 - f32(0.8)) * (values - decoded))


@each_coding
@pytest.mark.parametrize("order", [(1, 2, 4), (3, 2, 2), (2, 1, 3), (1, 1, 8)])
@pytest.mark.parametrize(("length", "dtype"), [(40, torch.float32), (4104, torch.float16), (30, torch.bfloat16)])
def test_swizzle_with_and_without_feedback(device, bits, kind, order, length, dtype):
    x = sample(24, length, device, dtype)
    moved = swizzled(array(x), *order)
    assert_encodes(ds.swizzle_quant(x, 24, bits, kind, *order), moved, bits, kind)
    error = sample(24, length, device, dtype) / 16
    before = array(error).copy()
    outputs = ds.loco_swizzle_quant(x, error, 0.8, 24, bits, kind, *order)
    assert_feedback(outputs, error, before, moved, bits, kind)


# On a GPU: the widest loads, narrow ones, and the kernel that takes any size.
@each_coding
@pytest.mark.parametrize(
    ("parts", "in_length", "out_length"),
    [
        (8, 2048, 2048),
        (8, 2080, 4160),
        (3, 192, 32),
        (17, 64, 96),
        (1, 32, 32),
        (8, 2008, 2008),
        (11, 24, 40),
        (4, 10, 6),
        (2, 4100, 8200),
    ],
)
def test_reduction_with_and_without_feedback(device, bits, kind, parts, in_length, out_length):
    size = 3 * int(np.lcm(in_length, out_length))
    in_groups, out_groups = parts * size // in_length, size // out_length
    codes, params = ds.quantize(sample(in_groups, in_length, device).view(1, -1), in_groups, bits, kind)
    total = summed(unpack(array(codes), bits), array(params), parts).reshape(out_groups, -1)
    outputs = ds.quantized_reduction(codes, params, in_groups, out_groups, bits, kind, parts)
    assert outputs[0].shape == (1, size * bits // 8)
    assert_encodes(outputs, total, bits, kind)
    narrow_total = summed_in_float16(unpack(array(codes), bits), array(params), parts).reshape(out_groups, -1)
    for dtype, values in ((torch.float32, total), (torch.float16, narrow_total)):
        error = sample(out_groups, out_length, device, dtype) / 16
        before = array(error).copy()
        outputs = ds.loco_quantized_reduction(codes, params, error, 0.8, in_groups, out_groups, bits, kind, parts)
        assert_feedback(outputs, error, before, values, bits, kind)


@each_coding
def test_the_residual_makes_up_what_the_receiver_lacks(device, bits, kind):
    """What DeepSpeed's own tests of LoCo ask, to float16's last place."""
    x, error = torch.randn(2, 64, 64).to(device, torch.float16)
    sent = x + error
    outputs = ds.loco_swizzle_quant(x, error, 0.0, 64, bits, kind, 1, 1, 1)
    assert_same(error, array(sent - ds.dequantize(*outputs, 64, bits, kind).view(64, 64)))
    assert error.any()


@each_coding
@pytest.mark.parametrize("arrange", [unaligned, strided])
def test_any_strides_and_alignment(device, bits, kind, arrange):
    x = sample(8, 64, device)
    codes, params = ds.quantize(arrange(x), 8, bits, kind)
    expected = assert_encodes((codes, params), array(x), bits, kind)
    assert_same(ds.dequantize(arrange(codes), arrange(params), 8, bits, kind), expected)
    total = summed(unpack(array(codes), bits), array(params), 2).reshape(4, -1)
    assert_encodes(ds.quantized_reduction(arrange(codes), arrange(params), 8, 4, bits, kind, 2), total, bits, kind)
    error = arrange(x / 16)
    outputs = ds.loco_swizzle_quant(x, error, 0.8, 8, bits, kind, 1, 1, 1)
    assert_feedback(outputs, error, array(x / 16), array(x), bits, kind)
    rounded = arrange(x)
    assert ds.ds_quantize_fp16(rounded, 8, bits) is rounded
    assert_same(rounded, array(ds.ds_quantize_fp16(x, 8, bits)))


@each_coding
@pytest.mark.parametrize("length", [32, 2048, 50])
@pytest.mark.parametrize("bad", [float("nan"), -float("nan"), float("inf"), -float("inf")])
def test_a_value_that_is_not_finite_spoils_only_its_group(device, bits, kind, length, bad):
    x = sample(6, length, device)
    expected = decode(*encode(array(x), bits, kind))
    x[3, -3], expected[3] = bad, np.nan
    error = torch.zeros_like(x)
    codes, params = ds.loco_swizzle_quant(x, error, 0.5, 6, bits, kind, 1, 1, 1)
    assert_same(ds.dequantize_fp32(codes, params, 6, bits, kind), expected)
    assert not codes.view(6, -1)[3].any()
    assert error.any(1).tolist()[2:5] == [True, False, True]
    reduced = ds.quantized_reduction(codes, params, 6, 3, bits, kind, 2)
    assert ds.dequantize(*reduced, 3, bits, kind).view(3, -1).isnan().sum(1).tolist() == [length, 0, 0]
    rounded = (ds.ds_quantize_asym_fp16 if kind else ds.ds_quantize_fp16)(x.clone(), 6, bits)
    assert_same(rounded[3], array(x[3]))
    assert rounded[4].isfinite().all()
    assert not torch.equal(rounded[4], x[4])


@each_coding
@pytest.mark.parametrize("size", [torch.finfo(torch.float32).max, 1e-34, 1e-44])
def test_the_ends_of_float32_stay_finite(device, bits, kind, size):
    x = torch.linspace(-1, 1, 32, device=device) * size
    decoded = ds.dequantize_fp32(*ds.quantize(x, 1, bits, kind), 1, bits, kind)
    assert (decoded - x).abs().max() <= 1.001 * max(size, 2**-119) / 2 ** (bits - 1)


@each_coding
@pytest.mark.parametrize("groups", [0, 4])
def test_empty_tensors(device, bits, kind, groups):
    x = torch.empty(0, 16, device=device)
    codes, params = ds.quantize(x, groups, bits, kind)
    assert params.tolist() == [[1, 0][: 1 + kind]] * groups
    assert ds.dequantize(codes, params, groups, bits, kind).shape == x.shape
    assert ds.swizzle_quant(x, groups, bits, kind, 1, 2, 2)[1].tolist() == params.tolist()
    assert ds.quantized_reduction(codes, params, groups, groups, bits, kind, 2)[1].tolist() == params.tolist()
    assert ds.ds_sr_quantize_fp32(x, groups, bits) is x


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("bits", "length"), [(1, 33), (4, 256), (8, 9001), (16, 64)])
def test_rounding_in_place(device, dtype, bits, length):
    x = sample(5, length, device, dtype)
    values, count = array(x), f32(2**bits)
    width = 2 * np.abs(values).max(1, keepdims=True) + f32(1e-5)
    expected = np.rint(values * (count / width)).clip(-count / 2, count / 2 - 1) * (width / count) + 0
    assert_same(ds.ds_quantize_fp32(x.clone(), 5, bits), expected)
    low = values.min(1, keepdims=True)
    width = values.max(1, keepdims=True) - low + f32(1e-5)
    expected = np.rint((values - low) * (count / width)) * (width / count) + low
    assert_same(ds.ds_quantize_asym_fp32(x.clone(), 5, bits), expected)


@pytest.mark.parametrize("function", [ds.ds_sr_quantize_fp32, ds.ds_sr_quantize_asym_fp32])
def test_stochastic_rounding_is_unbiased_and_follows_the_seed(device, function, monkeypatch):
    x = torch.tensor([-8, 8, 0.25, -2.9, 6.5]).repeat(40, 1000)
    rounded = function(x.to(device, copy=True), 40, 4).cpu()
    draws = rounded.view(-1, 5)[:, 2:]
    assert (draws - x[0, 2:5]).abs().max() < 1
    assert (draws - draws.round()).abs().max() < 1e-4
    assert (draws.double().mean(0) - x[0, 2:5]).abs().max() < 4 * 0.5 / len(draws) ** 0.5
    assert rounded.max().item() == pytest.approx(7, abs=1e-4)
    assert not torch.equal(rounded[0], rounded[1])
    assert not torch.equal(rounded, function(x.to(device, copy=True), 40, 4).cpu())
    monkeypatch.setenv("OPSMITH_CPU", "baseline")
    ds._op.cache_clear()
    torch.manual_seed(0)
    assert torch.equal(rounded, function(x, 40, 4))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("length", [64, 5000, 10])
def test_experimental_decoders(device, bits, length):
    codes = torch.randint(256, (7, length * bits // 8), dtype=torch.uint8)
    scales, minima = (torch.rand(7, 1) * 100 + 0.1).half(), torch.randn(7, 1).half()
    unpacked = codes if bits == 8 else torch.stack([codes >> 4, codes & 15], -1).view(7, -1)
    function = getattr(ds, f"dequantize_int{bits}_to_half_experimental")
    out = function(codes.to(device), scales.to(device), minima.to(device), 7, length)
    assert (out.dtype, out.shape) == (torch.float16, (7, length))
    assert_same(out, unpacked.numpy().astype(np.float16) / scales.numpy() + minima.numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("length", [4096, 4098])
def test_more_values_than_32_bits_can_count(length):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    groups, tail = 2**20 + 8, sample(8, length, "cuda")
    x = torch.zeros(groups, length, dtype=torch.float16, device="cuda")
    x[-8:] = tail
    codes, params = ds.quantize(x, groups, 8, ds.Symmetric)
    del x
    expected = assert_encodes((codes[-8:], params[-8:]), array(tail), 8, ds.Symmetric)
    assert_same(ds.dequantize(codes, params, groups, 8, ds.Symmetric)[-8:], expected)
    reduced = ds.quantized_reduction(codes.view(-1), params, groups, groups // 2, 8, ds.Symmetric, 2)
    assert_encodes((reduced[0][-8 * length :], reduced[1][-8:]), expected, 8, ds.Symmetric)
