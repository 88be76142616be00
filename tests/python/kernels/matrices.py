"""Random matrices for the inference op, each with the float64 weights that it stands for."""

from dataclasses import dataclass
from typing import ClassVar
from unittest import mock

import input_rounding
import pytest
import torch
from torch.nn import functional

TYPES = [torch.float32, torch.float16, torch.bfloat16]
FORMATS = ["int8", "int4", "fp8_e4m3", "fp6_e3m2"]
COMPACT = [*TYPES[1:], *FORMATS]
STORAGES = [*TYPES, *FORMATS]
GROUP = 128
# Integer formats with zero points or smaller groups, as "format/columns of a group". They go wherever a name does.
GROUPED = [
    "int4_zero_point/64",
    "int4_zero_point/32",
    "int4_zero_point/128",
    "int4/32",
    "int8_zero_point/64",
    "int8/32",
]

only_on_gpu = pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def group_of(name):
    return int(name.partition("/")[2] or GROUP)


def values_of(name):
    """What each code of a format stands for, before any zero point."""
    if name == "fp8_e4m3":
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    if name == "fp6_e3m2":
        sizes = [(mantissa + 4 * (e > 0)) * 2.0 ** (max(e, 1) - 5) for e in range(8) for mantissa in range(4)]
        return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float64)
    half = {"int8": 128, "int4": 8}[name[:4]]
    return torch.arange(-half, half, dtype=torch.float64).roll(half)


def pack(codes, bits):
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)
    stream = (codes.to(torch.uint8)[..., None] >> places[:bits] & 1).flatten(1)
    stream = functional.pad(stream, (0, -stream.shape[1] % 8))
    return (stream.unflatten(1, (-1, 8)) << places).sum(-1, dtype=torch.uint8)


def shifted(tensor, offset):
    """A copy that starts `offset` elements into its allocation."""
    return torch.cat([tensor.new_zeros(offset), tensor.flatten()])[offset:].view(tensor.shape)


@dataclass
class Matrix:
    handle: object
    weight: torch.Tensor
    bias: torch.Tensor | None
    # Where the CPU's integer kernels multiply: the format, its group size, and the range of each weight's codes.
    format: str = ""
    group: int = 0
    ranges: torch.Tensor | None = None
    tensors: tuple = ()  # that the op reads: the floats, or the codes and scales
    rounds: ClassVar[bool] = False  # whether a call rounds its inputs as those kernels do

    def inputs(self, x):
        return input_rounding.rounded(x, self.format, self.group) if self.group else x

    def __call__(self, x):
        x = self.inputs(x) if self.rounds else x
        return functional.linear(x, self.weight, None if self.bias is None else self.bias.double())


def coded_matrix(backend, name, codes, scales, bias=None, offset=0, centred=False):
    """A format with zero points gets random ones, which take the place of the scales' low bits.

    If `centred`, they lie near the codes' mean, as a quantizer's do. Otherwise a group's weights have a mean as large
    as their spread, which makes a model magnify its roundings.
    """
    values, columns, group = values_of(name).to(backend.device), codes.shape[1], group_of(name)
    packed = shifted(pack(codes, len(values).bit_length() - 1), offset)
    zeros, words = torch.zeros_like(scales, dtype=torch.int32), scales
    if "zero_point" in name:
        zeros = zeros.random_(-2, 2) % len(values) if centred else zeros.random_(len(values))
        scales = (scales.view(torch.int32) & -len(values)).view(torch.float32)
        words = (scales.view(torch.int32) | zeros).view(torch.float32)
    zeros, scales = (each.repeat_interleave(group, 1)[:, :columns] for each in (values[zeros.long()], scales.double()))
    weight = (values[codes] - zeros) * scales
    tensors = packed, shifted(words, offset)
    handle = backend.op.quantized_matrix(name.partition("/")[0], *tensors, columns, bias)
    if name.startswith("int") and input_rounding.is_in_force(backend.device):
        return Matrix(handle, weight, bias, name, group, scales.abs() * len(values), tensors)
    return Matrix(handle, weight, bias, tensors=tensors)


def with_rounding(compute):
    with mock.patch.object(Matrix, "rounds", True):
        return compute()


def random_matrix(backend, storage, rows, columns, bias_type=None, offset=0, column_major=False, centred=False):
    """Keeps the size of its input, roughly. `storage` is a type or a format's name."""
    device = backend.device
    bias = None if bias_type is None else shifted((torch.randn(rows, device=device) / 4).to(bias_type), offset)
    if storage in TYPES:
        weight = (torch.randn(rows, columns, device=device) / columns**0.5).to(storage)
        weight = shifted(weight.t(), offset).t() if column_major else shifted(weight, offset)
        return Matrix(backend.op.matrix(weight, bias), weight.double(), bias, tensors=(weight,))
    values = values_of(storage).to(device)
    codes = torch.randint(len(values), (rows, columns), device=device)
    codes[values.isnan()[codes]] = 0
    spread = (values.square().nanmean().item() * columns * (2 if "zero_point" in storage and not centred else 1)) ** 0.5
    scales = (torch.rand(rows, -(-columns // group_of(storage)), device=device) + 0.5) / spread
    return coded_matrix(backend, storage, codes, scales, bias, offset, centred)


def multiply(backend, x, matrix, dtype=torch.float32):
    """A row beyond the output shows any write past its end."""
    out = torch.full((len(x) + 1, len(matrix.weight)), torch.nan, dtype=dtype, device=backend.device)
    backend.op.multiply(x, matrix.handle, out[:-1])
    assert out[-1].isnan().all()
    return out[:-1]


def assert_product(out, x, weight, bias, tolerance, slack=0):
    """Each element's error is measured against the size of its own terms."""
    x, weight = x.double(), weight.double()
    expected = functional.linear(x, weight, None if bias is None else bias.double())
    scale = functional.linear(x.square(), weight.square()).sqrt() + expected.abs()
    error = (out.double() - expected).abs()
    wrong = ~(error <= tolerance * scale + slack)
    assert not wrong.any(), (
        f"{list(x.shape)} by {list(weight.shape)}: {wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}, "
        f"by up to {(error / scale)[wrong].max():.1e}"
    )


def assert_product_with(out, x, matrix, tolerance):
    """Integer kernels add an offset to the codes, and take it off in float32: a few roundings of terms of that size."""
    slack = 2**-22 * functional.linear(x.double().abs(), matrix.ranges) if matrix.group else 0
    assert_product(out, matrix.inputs(x), matrix.weight, matrix.bias, tolerance, slack)


def tolerance_for(backend, storage):
    # Where tensor cores work in bfloat16, they keep 16 bits of each input.
    return 8e-5 if backend.device == "cuda" and storage not in TYPES[:2] else 1e-5


def check_product(backend, storage, matrix, tokens, size=1):
    x = torch.randn(tokens, matrix.weight.shape[1], device=backend.device) * size
    assert_product_with(multiply(backend, x, matrix), x, matrix, tolerance_for(backend, storage))
