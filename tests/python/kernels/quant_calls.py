"""Calls the quantizer ops on several back ends at once, between guard bytes, and demands the same bytes of all."""

import functools
import math
from dataclasses import dataclass

import instruction_sets
import numpy as np
import pytest
import quant_reference as reference
import torch

import opsmith

TYPES = (torch.float32, torch.float16, torch.bfloat16)
BACKENDS = {"cpu": instruction_sets.OFFERED, "cuda": ("baseline", "cuda")}
GUARD_BYTES, FILLER = 256, 0xA5


def each_of(formats):
    return pytest.mark.parametrize("fmt", formats, ids=str)


def device_of(backend):
    return "cuda" if backend == "cuda" else "cpu"


@functools.cache
def load(name, backend):
    with pytest.MonkeyPatch.context() as patch:
        if backend != "cuda":
            instruction_sets.choose(patch, backend)
        op = opsmith.load(name)
        op.prepare("cuda:0" if backend == "cuda" else "cpu")
    return op


def best(fmt, device):
    return load(fmt.op, BACKENDS[device][-1])


@dataclass(frozen=True)
class Placement:
    """How many elements past an aligned address each tensor starts, and the bytes between rows of codes."""

    codes: int = 0
    scales: int = 0
    offsets: int = 0
    out: int = 0
    gap: int = 0


ALIGNED = Placement()


class Guarded:
    def __init__(self, rows, columns, dtype, device, shift=0, gap=0):
        size = (shift + rows * (columns + gap)) * dtype.itemsize + 2 * GUARD_BYTES
        self.memory = torch.full((size,), FILLER, dtype=torch.uint8, device=device)
        self.place = ((rows, columns), (max(columns + gap, 1), 1), GUARD_BYTES // dtype.itemsize + shift)
        self.tensor = self.memory.view(dtype).as_strided(*self.place)

    def read(self):
        memory = self.memory.to("cpu", copy=True)
        inside = memory.view(self.tensor.dtype).as_strided(*self.place)
        values = inside.clone(memory_format=torch.contiguous_format)
        inside.copy_(memory[: inside.element_size()].view(inside.dtype).clone()[0])
        assert (memory.numpy() == FILLER).all(), "bytes outside the output changed"
        return values


def moved(x, device):
    """Unlike `x.to(device)`, keeps the strides and the offset."""
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return storage.to(device).as_strided(x.shape, x.stride(), x.storage_offset())


def as_matrix(x):
    return x.float().reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.dim() else 1).numpy()


def random_values(shape, dtype=torch.float32, seed=0):
    """Heavy-tailed, so that neighbouring groups have unlike scales and small values reach the subnormal codes."""
    generator = np.random.default_rng(seed)
    values = generator.standard_normal(shape, np.float32) * np.exp(generator.standard_normal(shape, np.float32))
    return torch.as_tensor(values).to(dtype)


class Buffers:
    """The tensors that hold an encoding."""

    def __init__(self, fmt, rows, columns, group_size, device, tensor_scale=None, at=ALIGNED):
        self.format, self.columns, self.group_size, self.tensor_scale = fmt, columns, group_size, tensor_scale
        groups = -(-columns // group_size)
        self.parts = {"codes": Guarded(rows, fmt.row_bytes(columns), torch.uint8, device, at.codes, at.gap)}
        if fmt.family == "deepspeed":
            self.parts["scales"] = Guarded(rows, 4, torch.uint8, device, at.scales, at.gap)
        else:
            dtype = torch.uint8 if fmt.family in ("mx", "nv") else torch.float32
            self.parts["scales"] = Guarded(rows, groups, dtype, device, at.scales)
        if fmt.family == "uint":
            self.parts["offsets"] = Guarded(rows, groups, torch.float32, device, at.offsets)
        self.arguments = {"format": fmt.name, "group_size": group_size}
        if fmt.op == "quantizer":
            self.arguments["offsets"] = None
        else:
            given = tensor_scale is not None
            self.arguments["tensor_scale"] = torch.tensor([float(tensor_scale)], device=device) if given else None
        self.arguments |= {name: part.tensor for name, part in self.parts.items()}

    @classmethod
    def holding(cls, encoded, device, at=ALIGNED):
        shape = (len(encoded.codes), encoded.columns)
        buffers = cls(encoded.format, *shape, encoded.group_size, device, encoded.tensor_scale, at)
        for name, part in buffers.parts.items():
            values = torch.from_numpy(np.ascontiguousarray(getattr(encoded, name)))
            if values.numel():
                part.tensor.copy_(values.reshape(-1).view(part.tensor.dtype).view(part.tensor.shape))
        return buffers

    def read(self):
        parts = {name: part.read().numpy() for name, part in self.parts.items()}
        if self.format.family == "deepspeed":
            parts["scales"] = parts["scales"].view(np.float32)
        return reference.Encoded(self.format, self.columns, self.group_size, **parts, tensor_scale=self.tensor_scale)


def assert_same_bits(found, expected, what, any_nan=False):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    wrong = found.view(f"u{found.itemsize}") != expected.view(f"u{found.itemsize}")
    if any_nan:
        wrong &= ~(np.isnan(found) & np.isnan(expected))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        pytest.fail(f"{what}: {wrong.sum()} of {wrong.shape} differ; {first} is {found[first]}, not {expected[first]}")


def assert_same_scales(found, expected, what=""):
    """The contract fixes neither a NaN's payload nor which zero is the lesser."""
    assert_same_bits(found.scales, expected.scales, f"scales {what}", any_nan=True)
    if expected.offsets is not None:
        np.testing.assert_array_equal(found.offsets, expected.offsets, f"offsets {what}")


def assert_same_encoding(found, expected, what=""):
    assert_same_scales(found, expected, what)
    assert_same_bits(found.codes, expected.codes, f"codes {what}")


def encode(device, fmt, x, group_size=128, seed=-1, tensor_scale=None, at=ALIGNED):
    """Formats with a fixed group size take that instead."""
    matrix, group_size = as_matrix(x), fmt.group_size(group_size)
    if fmt.family == "nv" and tensor_scale is None:
        tensor_scale = reference.tensor_scale_of(matrix)
    results = {}
    for backend in BACKENDS[device]:
        buffers = Buffers(fmt, *matrix.shape, group_size, device_of(backend), tensor_scale, at)
        load(fmt.op, backend).encode(x=moved(x, device_of(backend)), seed=seed, **buffers.arguments)
        results[backend] = buffers.read()
        for name in reversed(buffers.parts):
            what = f"{name} on {backend} against baseline, for {x.dtype} {list(x.shape)} in groups of {group_size}"
            assert_same_bits(getattr(results[backend], name), getattr(results["baseline"], name), what)
    return results["baseline"]


def check_encode(device, fmt, x, group_size=128, **options):
    found = encode(device, fmt, x, group_size, **options)
    expected = reference.encode(fmt, as_matrix(x), found.group_size, found.tensor_scale)
    assert_same_encoding(found, expected, f"of {x.dtype} {list(x.shape)} in groups of {found.group_size}")
    return found


def assert_decoded(found, expected, what=""):
    rounded = torch.from_numpy(np.ascontiguousarray(expected)).to(found.dtype)
    assert_same_bits(found.cpu().float().numpy(), rounded.float().numpy(), f"{found.dtype} values {what}", any_nan=True)


def check_decode(device, encoded, dtype=torch.float32, rows=None, at=ALIGNED):
    expected = encoded.decode() if rows is None else encoded.decode()[rows]
    for backend in BACKENDS[device]:
        place = device_of(backend)
        out = Guarded(*expected.shape, dtype, place, at.out)
        chosen = None if rows is None else torch.tensor([0, *rows], device=place)[1:]
        arguments = Buffers.holding(encoded, place, at).arguments
        load(encoded.format.op, backend).decode(rows=chosen, out=out.tensor, **arguments)
        assert_decoded(out.read(), expected, f"on {backend} in groups of {encoded.group_size}")
    return expected


def check_round_trip(device, fmt, x, group_size=128, at=ALIGNED, **options):
    """Returns the decoded values before they are rounded to x's type."""
    return check_decode(device, check_encode(device, fmt, x, group_size, at=at, **options), x.dtype, at=at)
