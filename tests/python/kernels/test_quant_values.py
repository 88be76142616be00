"""Every code, every 16-bit input and the awkward values, byte for byte."""

import numpy as np
import pytest
import quant_reference as reference
import torch
from quant_calls import (
    BACKENDS,
    TYPES,
    Guarded,
    as_matrix,
    assert_same_bits,
    check_decode,
    check_encode,
    check_round_trip,
    device_of,
    each_of,
    encode,
    load,
    moved,
    random_values,
)
from quant_reference import DEEPSPEED, F32, FLOATS, FORMATS, MX, NVFP4, PLAIN, SIGNED, UNSIGNED

pytestmark = pytest.mark.usefixtures("one_thread")

HALVES = pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
FLOAT_MAX = float(np.finfo(F32).max)
# One for each way in which a GPU walks a tensor.
GROUP_SIZES = (32, 40, 5)


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def led_by(peak, values, group_size):
    """Rows of one group, each of which starts with `peak`."""
    padded = torch.cat([values, values.new_zeros(-len(values) % (group_size - 1))]).view(-1, group_size - 1)
    return torch.cat([padded.new_full((len(padded), 1), float(peak)), padded], dim=1)


def test_the_reference_has_the_documented_ranges():
    assert [each.largest for each in PLAIN] == [448, 57344, 28, 7.5, 6, 510]
    assert [each.largest for each in DEEPSPEED] == [480, 114688, 28, 6, 510]
    assert np.array_equal(reference.float_values(3, 2, subnormals=True), reference.BY_NAME["fp6_e3m2"].values)


@HALVES
@each_of(FLOATS + SIGNED)
def test_every_16_bit_input_with_a_scale_of_one(device, fmt, dtype):
    values = every_finite(dtype)
    x = led_by(fmt.largest, values[values.float().abs() <= float(fmt.largest)], fmt.group_size(32))
    encoded = check_encode(device, fmt, x, 32, tensor_scale=F32(1) if fmt is NVFP4 else None)
    assert (encoded.group_scales() == 1).all()


@HALVES
@each_of(FORMATS)
def test_every_16_bit_input_among_values_of_like_size(device, fmt, dtype):
    values = every_finite(dtype)
    disorder = random_values(len(values)).clamp(-3, 3) * 0.02
    values = values[(values.abs().view(torch.int16) / 2**15 + disorder).argsort()]
    check_round_trip(device, fmt, values.view(-1, 256), 64)


@each_of(FLOATS + SIGNED + DEEPSPEED)
def test_float32_at_and_beside_every_tie(device, fmt):
    ties = (fmt.levels[:-1] + fmt.levels[1:]) / 2
    values = np.concatenate([np.nextafter(ties, F32("-inf")), ties, np.nextafter(ties, F32("inf")), fmt.levels])
    for group_size in {fmt.group_size(each) for each in GROUP_SIZES}:
        x = led_by(fmt.largest, torch.from_numpy(values), group_size)
        check_encode(device, fmt, x, group_size, tensor_scale=F32(1) if fmt is NVFP4 else None)


@each_of([*PLAIN, NVFP4, *SIGNED, *UNSIGNED])
def test_the_division_is_correctly_rounded(device, fmt):
    """Quotients within a place or two of a tie, which a product with the reciprocal puts on the wrong side."""
    generator = np.random.default_rng(1)
    group_size = fmt.group_size(32)
    peaks = np.exp2(generator.uniform(-4, 4, (2048, 1)) if fmt is NVFP4 else generator.uniform(-120, 120, (2048, 1)))
    peaks = peaks.astype(F32)
    tensor_scale = reference.tensor_scale_of(peaks) if fmt is NVFP4 else None
    ends = np.hstack([peaks, np.zeros_like(peaks)])
    scales = reference.encode(fmt, ends, group_size, tensor_scale).group_scales()
    ties = generator.choice((fmt.levels[:-1] + fmt.levels[1:]) / 2, (len(peaks), group_size - 2))
    near = ((ties * scales).view(np.int32) + generator.integers(-1, 2, ties.shape, np.int32)).view(F32)
    x = np.hstack([ends, near.clip(-peaks, peaks)])
    encoded = check_encode(device, fmt, torch.from_numpy(x), group_size)
    shortcut = reference.nearest_codes(fmt, (x * (1 / scales.clip(1e-38))).clip(-fmt.largest, fmt.largest))
    assert (shortcut != encoded.unpacked())[scales[:, 0] > 1e-38].sum() > 100


@each_of(FORMATS + DEEPSPEED)
def test_every_code_decodes(device, fmt):
    generator = np.random.default_rng(2)
    if fmt.family in ("mx", "nv"):
        scales = np.arange(256 if fmt in MX else 128, dtype=np.uint8)
    else:
        scales = np.array([1, 0, 0.3, 1e-3, 117.7, 1e-7, 1e-39, 1e-45, 1e30, 3e38, np.nan], F32)
    columns = max(2**fmt.bits, 32)
    group_size = fmt.group_size(columns)
    codes = reference.pack(np.tile(np.arange(columns) % 2**fmt.bits, (len(scales), 1)), fmt.bits)
    scales = np.repeat(scales[:, None], columns // group_size, axis=1)
    offsets = generator.standard_normal(scales.shape, F32) if fmt in UNSIGNED else None
    encoded = reference.Encoded(fmt, columns, group_size, codes, scales, offsets, F32(0.37) if fmt is NVFP4 else None)
    for dtype in TYPES:
        check_decode(device, encoded, dtype)


@each_of(FORMATS + DEEPSPEED)
def test_scales_of_every_size(device, fmt):
    for group_size in {fmt.group_size(each) for each in GROUP_SIZES}:
        unit = np.random.default_rng(3).uniform(-1, 1, (277, group_size))
        x = torch.from_numpy(np.ldexp(unit, np.arange(-150, 127)[:, None]).astype(F32))
        check_round_trip(device, fmt, x, group_size)


@pytest.mark.parametrize("peak", [1e-44, 1e-41, 1e-38, 1e-33, 1e38])
def test_nvfp4_with_a_tiny_or_huge_tensor_scale(device, peak):
    check_round_trip(device, NVFP4, (random_values((9, 64)).double().clamp(-3, 3) * peak).float())


@pytest.mark.parametrize("tensor_scale", [1e-5, 1, 3000])
def test_nvfp4_with_a_tensor_scale_from_elsewhere(device, tensor_scale):
    check_round_trip(device, NVFP4, random_values((9, 64)), tensor_scale=F32(tensor_scale))


@each_of(FORMATS)
def test_the_largest_floats_stay_finite(device, fmt):
    peaks = (np.array([FLOAT_MAX], F32).view(np.int32) - np.arange(64, dtype=np.int32)).view(F32)
    x = torch.from_numpy(peaks[:, None] * np.linspace(0, 1, 32, dtype=F32))
    assert np.isfinite(check_round_trip(device, fmt, torch.cat([x, -x]), 32)).all()


@each_of(FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_largest_floats_stay_finite_under_stochastic_rounding(device, fmt, dtype):
    x = (torch.linspace(0.9, 1, 256)[:, None] * torch.linspace(1, 0, 32) * torch.finfo(dtype).max).to(dtype)
    decoded = check_decode(device, encode(device, fmt, x, 32, seed=0))
    assert torch.from_numpy(decoded).to(dtype).isfinite().all()


@each_of(UNSIGNED)
def test_a_range_wider_than_float32_holds(device, fmt):
    x = (torch.linspace(-1, 1, 32) * torch.tensor([[0.51], [0.75], [0.99], [1]]) * FLOAT_MAX).float()
    error = np.abs(check_round_trip(device, fmt, x, 32).astype(np.float64) - x.numpy())
    assert error.max() <= 1.01 * FLOAT_MAX / float(fmt.largest)


@each_of(FORMATS + DEEPSPEED)
def test_zeros_and_constants(device, fmt):
    for dtype, group_size in zip(TYPES, map(fmt.group_size, GROUP_SIZES), strict=True):
        x = random_values((7, group_size), dtype)
        x[0], x[1], x[2], x[3], x[4] = 0.0, -0.0, 0.0, 1.5, -1.5
        x[2, ::2] = x[5, ::2] = -0.0
        assert not check_round_trip(device, fmt, x, group_size)[:3].any()
        assert not check_round_trip(device, fmt, x[:3], group_size).any()


@each_of(FORMATS + DEEPSPEED)
def test_nan_and_infinity_spoil_their_own_group_alone(device, fmt):
    for dtype in TYPES:
        for group_size in {fmt.group_size(each) for each in GROUP_SIZES}:
            x = random_values((4, group_size, 3, group_size), dtype)
            for index, poison in enumerate([torch.nan, -torch.nan, torch.inf, -torch.inf]):
                x[index, :, 1].fill_diagonal_(poison)
            x = x.view(-1, group_size if fmt in DEEPSPEED else 3 * group_size)
            decoded = check_round_trip(device, fmt, x, group_size).reshape(-1, 3, group_size)
            assert np.isnan(decoded[:, 1]).all()
            assert np.isfinite(decoded[:, ::2]).all()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_find_tensor_scale(device, dtype):
    x = random_values((301, 1000), dtype)
    x[5, 7], x[100, 0], x[300, 998] = torch.nan, torch.inf, -torch.inf
    cases = [x, x.t(), x[1:, 3:70:2], x[:1].expand(3, -1), x[0, 0], x[:0], x[5, 7:8], x.new_zeros(40), x[0] * 1e-40]
    for length, index in [(1, 0), (7, 6), (1000, 0), (1001, 1000), (300_001, 300_000), (300_001, 150_000)]:
        cases.append(random_values(length + 1, dtype)[1:].index_fill_(0, torch.tensor(index), -30_000))
    for case in cases:
        expected = np.full((1, 1), reference.tensor_scale_of(as_matrix(case)))
        for backend in BACKENDS[device]:
            found = Guarded(1, 1, torch.float32, device_of(backend), shift=1)
            found.tensor.fill_(1e30)
            load("fp_quantizer", backend).find_tensor_scale(moved(case, device_of(backend)), found.tensor[0])
            assert_same_bits(found.read().numpy(), expected, f"the scale of {list(case.shape)} on {backend}")
