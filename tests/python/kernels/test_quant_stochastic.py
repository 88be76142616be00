"""Rounding with a seed. `encode` holds every back end to the same bytes."""

import numpy as np
import pytest
import quant_reference as reference
import torch
from quant_calls import (
    TYPES,
    Placement,
    as_matrix,
    assert_same_encoding,
    assert_same_scales,
    each_of,
    encode,
    random_values,
)
from quant_reference import BY_NAME, DEEPSPEED, F32, FORMATS, NVFP4, UNSIGNED

pytestmark = pytest.mark.usefixtures("one_thread")

# In standard deviations: chance exceeds it once in 500 million times.
LIMIT = 6


def neighbours(fmt, quotients):
    levels = fmt.levels
    return levels[np.searchsorted(levels, quotients, "right") - 1], levels[np.searchsorted(levels, quotients)]


@each_of(FORMATS + DEEPSPEED)
def test_a_value_goes_to_one_of_its_neighbours(device, fmt):
    for index, (columns, group_size) in enumerate([(512, 128), (1024, 512), (240, 24), (2064, 2064), (101, 3)]):
        x = random_values((9, columns), TYPES[index % 3], index)
        x[1], x[2, 5], x[3, 0] = 0, torch.nan, -torch.inf
        if x.dtype != torch.float16:
            x[4] *= 1e-39
        found = encode(device, fmt, x, columns if fmt in DEEPSPEED else group_size, seed=index)
        expected = reference.encode(fmt, as_matrix(x), found.group_size, found.tensor_scale, round_scales_up=True)
        assert_same_scales(found, expected)
        below, above = neighbours(fmt, expected.quotients(as_matrix(x)))
        values = fmt.values[found.unpacked()]
        assert ((values == below) | (values == above)).all()
        assert np.array_equal(found.codes, reference.pack(found.unpacked(), fmt.bits)), "spare bits are set"


@each_of(FORMATS + DEEPSPEED)
def test_exact_values_are_kept(device, fmt):
    x = np.random.default_rng(0).choice(fmt.levels, (4096, fmt.group_size(32)))
    x[:, 0], x[:, 1] = fmt.levels[0], fmt.levels[-1]
    encoded = encode(device, fmt, torch.from_numpy(x), 32, seed=1, tensor_scale=F32(1) if fmt is NVFP4 else None)
    assert np.array_equal(encoded.decode(), x)


@each_of(FORMATS + DEEPSPEED)
def test_the_mean_error_is_zero(device, fmt):
    """For each value apart. The peak is one that rounding an MX or NVFP4 scale to nearest would saturate."""
    draws, peak = 8192, 1.97
    row = (peak * np.geomspace(1, 1e-6, 32) ** np.linspace(0, 1, 32) * np.resize([1, -1], 32)).astype(F32)
    if fmt in DEEPSPEED:
        # Nothing but the two smallest codes lies around zero, and a value keeps its sign.
        row = np.copysign(np.maximum(np.abs(row), 1.3 * peak * fmt.values[0] / fmt.largest), row).astype(F32)
    x = torch.from_numpy(row).expand(draws, -1).contiguous()
    encoded = encode(device, fmt, x, 32, seed=2, tensor_scale=F32(0.32) if fmt is NVFP4 else None)
    quotients = encoded.quotients(x.numpy())[0]
    below, above = neighbours(fmt, quotients)
    # The step's share bounds the count of rare events, which is far from normal.
    deviation = np.sqrt((quotients - below) * (above - quotients) / draws) + (above - below) / draws
    allowed = LIMIT * deviation * encoded.spread(encoded.group_scales())[0]
    rounding = 1e-6 * (peak if fmt in UNSIGNED else np.abs(row))
    assert (np.abs(encoded.decode().mean(axis=0, dtype=np.float64) - row) <= allowed + rounding).all()


def coin_flips(device, fmt, seed):
    """Plus or minus one for each of many values that lie halfway between two codes."""
    low, high = fmt.levels[-2:]
    x = torch.full((256, 512), float(low + high) / 2)
    x[:, 0], x[:, 1] = float(fmt.levels[0]), float(high)
    return np.where(fmt.values[encode(device, fmt, x, 512, seed).unpacked()[:, 2:]] == high, 1.0, -1.0)


def assert_unrelated(first, second):
    assert abs(np.mean(first * second)) < LIMIT / np.sqrt(first.size)


@each_of([BY_NAME["fp8_e4m3"], BY_NAME["int4"]])
def test_draws_are_independent(device, fmt):
    flips = coin_flips(device, fmt, 0)
    for seed in (1, 2, 2**32, 2**63 - 1):
        other = coin_flips(device, fmt, seed)
        assert_unrelated(flips, other)
        for first, second in [(flips, other), (other, flips)]:
            assert_unrelated(first[1:], second[:-1])
            assert_unrelated(first[:, 1:], second[:, :-1])
    for lag in (1, 2, 3, 4, 8, 16, 32, 64, 128):
        assert_unrelated(flips[lag:], flips[:-lag])
        assert_unrelated(flips[:, lag:], flips[:, :-lag])
        assert_unrelated(flips[1:, :-lag], flips[:-1, lag:])
        assert_unrelated(flips[1:, lag:], flips[:-1, :-lag])
    for axis in (0, 1):
        assert np.abs(flips.mean(axis)).max() < LIMIT / np.sqrt(flips.shape[axis])


@each_of(FORMATS)
def test_a_draw_depends_on_seed_row_and_column_alone(device, fmt):
    x = random_values((6, 384), torch.bfloat16)
    options = {"seed": 7, "tensor_scale": F32(0.02) if fmt is NVFP4 else None}
    expected = encode(device, fmt, x, **options)
    for same in (x, x.float(), x.view(2, 3, 384), x.t().contiguous().t()):
        assert_same_encoding(encode(device, fmt, same, **options), expected)
    assert_same_encoding(encode(device, fmt, x, at=Placement(codes=1, gap=3), **options), expected)
    for columns in (256, 264, 259):
        corner = encode(device, fmt, x[:4, :columns].contiguous(), **options)
        assert np.array_equal(corner.unpacked()[:, :256], expected.unpacked()[:4, :256])


@each_of([BY_NAME["fp6_e3m2"], BY_NAME["uint8"]])
def test_any_negative_seed_rounds_to_nearest(device, fmt):
    x = random_values((4, 128))
    for seed in (-2, -(2**63)):
        assert_same_encoding(encode(device, fmt, x, seed=seed), reference.encode(fmt, x.numpy(), 128))
