"""The formats by name: which op has each, and how much room it takes."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch

from opsmith.functions import is_traced
from opsmith.loader import load

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
DEFAULT_GROUP_SIZE = 128


@dataclass(frozen=True)
class Format:
    name: str
    op_name: str
    # What the op calls it.
    code: str
    bits: int
    fixed_group_size: int | None = None
    scale_dtype: torch.dtype = torch.float32
    symmetric: bool = True
    has_tensor_scale: bool = False
    # They lie in the scales' low bits.
    has_zero_points: bool = False

    def row_bytes(self, columns: int) -> int:
        return (columns * self.bits + 7) // 8

    def group_size(self, asked: int | None) -> int:
        if asked is None:
            return self.fixed_group_size or (64 if self.has_zero_points else DEFAULT_GROUP_SIZE)
        size = whole_number("group_size", asked, 1)
        if self.fixed_group_size not in (None, size):
            raise ValueError(
                f"group_size is {size}, and {self.name} always has groups of {self.fixed_group_size}\n"
                "  fix: leave group_size out"
            )
        if self.has_zero_points and size not in (32, 64, 128):
            raise ValueError(f"group_size is {size}, and {self.name} has groups of 32, 64 or 128")
        return size


_FORMATS = (
    Format("fp8_e4m3", "fp_quantizer", "fp8_e4m3", 8),
    Format("fp8_e5m2", "fp_quantizer", "fp8_e5m2", 8),
    Format("fp6_e3m2", "fp_quantizer", "fp6_e3m2", 6),
    Format("fp6_e2m3", "fp_quantizer", "fp6_e2m3", 6),
    Format("fp4_e2m1", "fp_quantizer", "fp4_e2m1", 4),
    Format("fp12_e4m7", "fp_quantizer", "fp12_e4m7", 12),
    Format("mxfp8", "fp_quantizer", "mxfp8_e4m3", 8, 32, torch.uint8),
    Format("mxfp8_e5m2", "fp_quantizer", "mxfp8_e5m2", 8, 32, torch.uint8),
    Format("mxfp6", "fp_quantizer", "mxfp6_e3m2", 6, 32, torch.uint8),
    Format("mxfp6_e2m3", "fp_quantizer", "mxfp6_e2m3", 6, 32, torch.uint8),
    Format("mxfp4", "fp_quantizer", "mxfp4_e2m1", 4, 32, torch.uint8),
    Format("nvfp4", "fp_quantizer", "nvfp4", 4, 16, torch.uint8, has_tensor_scale=True),
    Format("int8", "quantizer", "int8", 8),
    Format("int4", "quantizer", "int4", 4),
    Format("int8_zero_point", "quantizer", "int8_zero_point", 8, has_zero_points=True),
    Format("int4_zero_point", "quantizer", "int4_zero_point", 4, has_zero_points=True),
)
_SYMMETRIC = {name: format for format in _FORMATS for name in (format.name, format.code)}
_ASYMMETRIC = {
    "int8": Format("int8", "quantizer", "uint8", 8, symmetric=False),
    "int4": Format("int4", "quantizer", "uint4", 4, symmetric=False),
}


def find_format(name: str, symmetric: bool) -> Format:
    if not isinstance(name, str) or name not in _SYMMETRIC:
        raise ValueError(f"there is no format {name!r}\n  fix: use one of {', '.join(_SYMMETRIC)}")
    if symmetric:
        return _SYMMETRIC[name]
    if name not in _ASYMMETRIC:
        kind = "signed" if _SYMMETRIC[name].has_zero_points else "symmetric"
        raise ValueError(f"{name} is always {kind}\n  fix: leave symmetric out, or use {' or '.join(_ASYMMETRIC)}")
    return _ASYMMETRIC[name]


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int that an op can take."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, and must be an integer")
    number = operator.index(value)
    if not least <= number < 2**63:
        raise ValueError(f"{name} is {number}, and must be from {least} to 2**63 - 1")
    return number


def aligned(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy if it starts between two elements' addresses, as one that is mapped from a file may."""
    is_plain = not is_traced() and type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return x.detach().clone() if is_plain and x.is_cpu and x.data_ptr() % x.element_size() else x


def check_float_type(name: str, dtype: object) -> None:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} is {dtype!r}, and must be torch.float32, torch.float16 or torch.bfloat16")


@functools.cache
def load_op(name: str) -> Any:
    return load(name)
