"""The functions of DeepSpeed's `fp_quantizer` module, on its layout: docs/deepspeed-layouts.md."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from opsmith.loader import load
from opsmith.quant.formats import aligned
from opsmith.quant.seeds import ROUND_TO_NEAREST, draw_seed, taking

# Tells DeepSpeed that each row ends with its scale, which holds on the CPU too.
CUDA_IMPL = True

_SCALE_BYTES = 4
# By bits and mantissa bits. DeepSpeed's Python asks for E4M7 with a mantissa of 4.
_FORMATS = {
    (8, 3): "deepspeed_fp8_e4m3",
    (8, 2): "deepspeed_fp8_e5m2",
    (6, 2): "deepspeed_fp6_e3m2",
    (4, 1): "deepspeed_fp4_e2m1",
    (12, 4): "deepspeed_fp12_e4m7",
    (12, 7): "deepspeed_fp12_e4m7",
}


@functools.cache
def _op() -> Any:
    return load("fp_quantizer")


class _Layout:
    """Rows of bytes, each the codes of one group and then its scale."""

    def __init__(self, bits: int, mantissa_bits: int, group_size: int) -> None:
        if (bits, mantissa_bits) not in _FORMATS:
            known = ", ".join(map(str, _FORMATS))
            raise ValueError(
                f"no format has {bits} bits with a mantissa of {mantissa_bits}\n"
                f"  fix: take (bits, mantissa bits) from {known}"
            )
        if group_size < 1 or group_size * bits % 8:
            raise ValueError(
                f"a group of {group_size} codes of {bits} bits does not fill one or more whole bytes\n"
                "  fix: make group_size a positive multiple of 4"
            )
        self.format, self.bits, self.group_size = _FORMATS[bits, mantissa_bits], bits, group_size
        self.row_bytes = group_size * bits // 8 + _SCALE_BYTES

    def group_count(self, values: torch.Tensor) -> int:
        return -(-values.numel() // self.group_size)

    def rows(self, packed: torch.Tensor) -> torch.Tensor:
        if packed.element_size() != 1 or not packed.is_contiguous():
            raise ValueError(
                f"the packed tensor is {packed.dtype} with strides {packed.stride()}, but must be contiguous bytes\n"
                "  fix: pass a contiguous uint8 tensor"
            )
        if packed.numel() % self.row_bytes or (packed.dim() == 2 and packed.shape[1] != self.row_bytes):
            raise ValueError(
                f"the packed tensor has shape {list(packed.shape)}, but groups of {self.group_size} codes of "
                f"{self.bits} bits need rows of {self.row_bytes} bytes\n"
                "  fix: use the same group size and format to allocate, quantize and dequantize"
            )
        return packed.view(packed.numel() // self.row_bytes, self.row_bytes).view(torch.uint8)

    def pieces(self, values: torch.Tensor, packed: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        """Values, codes and scales: of the whole groups, and then of a short last one."""
        rows, groups = self.rows(packed), self.group_count(values)
        if len(rows) != groups:
            raise ValueError(
                f"{values.numel()} values in groups of {self.group_size} need {groups} packed rows, "
                f"but there are {len(rows)}\n"
                "  fix: pass tensors that belong together, with a group size that divides the number of values"
            )
        whole, rest = divmod(values.numel(), self.group_size)
        flat, scales = values.reshape(-1), rows[:, -_SCALE_BYTES:]
        yield flat[: len(flat) - rest].view(whole, self.group_size), rows[:whole, :-_SCALE_BYTES], scales[:whole]
        if rest:
            yield flat[None, -rest:], rows[whole:, : -(-rest * self.bits // 8)], scales[whole:]


def _require_contiguous(out: torch.Tensor) -> None:
    if not out.is_contiguous():
        raise ValueError(f"the output has strides {out.stride()}, but must be contiguous\n  fix: use torch.empty")


def empty_rows(x: torch.Tensor, group_size: int, bits: int, mantissa_bits: int) -> torch.Tensor:
    """Room for `quantize` to encode `x` in."""
    layout = _Layout(bits, mantissa_bits, group_size)
    return torch.empty(layout.group_count(x), layout.row_bytes, dtype=torch.uint8, device=x.device)


def quantize(
    out: torch.Tensor, x: torch.Tensor, group_size: int, stochastic: bool, bits: int, mantissa_bits: int
) -> torch.Tensor:
    """Fills `out` with the packed rows, and returns it."""
    layout = _Layout(bits, mantissa_bits, group_size)
    seed = draw_seed(x.device) if stochastic else ROUND_TO_NEAREST
    for values, codes, scales in layout.pieces(aligned(x).detach(), out):
        taking(seed, _op(), "encode")(layout.format, values, values.shape[1], codes, scales, None, seed)
        if values.shape[1] < layout.group_size:
            layout.rows(out)[-1, codes.shape[1] : -_SCALE_BYTES] = 0
    return out


def dequantize(
    out: torch.Tensor, packed: torch.Tensor, group_size: int, mantissa_bits: int, exponent_bits: int
) -> None:
    """Fills `out` with the values."""
    layout = _Layout(1 + exponent_bits + mantissa_bits, mantissa_bits, group_size)
    _require_contiguous(out)
    for values, codes, scales in layout.pieces(out.detach(), packed):
        _op().decode(layout.format, codes, scales, None, values.shape[1], None, values)


def _check_indexes(indexes: torch.Tensor, count: int) -> None:
    # A graph cannot wait for the answer. There the op fills what a wrong index selects with NaN.
    if indexes.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    for index in torch.stack(torch.aminmax(indexes)).tolist():
        if not 0 <= index < count:
            raise IndexError(f"index {index} is out of range: the packed tensor holds {count} slices")


def selective_dequantize(
    out: torch.Tensor,
    packed: torch.Tensor,
    indexes: torch.Tensor,
    group_size: int,
    mantissa_bits: int,
    exponent_bits: int,
) -> None:
    """Fills `out` with the slices that `indexes` selects along the first axis of the tensor that was quantized."""
    layout = _Layout(1 + exponent_bits + mantissa_bits, mantissa_bits, group_size)
    rows = layout.rows(packed)
    _require_contiguous(out)
    if indexes.dim() != 1 or indexes.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"indexes is {indexes.dtype} {list(indexes.shape)}, but must be an int32 or int64 vector")
    if out.numel() == 0 and out.shape[0] == len(indexes):
        return
    groups, rest = divmod(out.numel(), max(len(indexes), 1) * group_size)
    if rest or not groups or not len(indexes) or len(rows) % groups:
        raise ValueError(
            f"an output of shape {list(out.shape)} is not {len(indexes)} slices of a tensor that was quantized in "
            f"{len(rows)} groups of {group_size}\n"
            "  fix: give the output one slice for each index, and use a group size that divides a slice"
        )
    _check_indexes(indexes, len(rows) // groups)
    first_rows = indexes.to(rows.device, torch.int64)[:, None] * groups
    chosen = (first_rows + torch.arange(groups, device=rows.device)).view(-1)
    codes, scales = rows[:, :-_SCALE_BYTES], rows[:, -_SCALE_BYTES:]
    _op().decode(layout.format, codes, scales, None, group_size, chosen, out.detach().view(-1, group_size))


def get_scales(scale_bytes: torch.Tensor, group_count: int) -> torch.Tensor:
    """The first four bytes of each row as float32 `[group_count, 1]`: a view, unless they are misaligned."""
    if not isinstance(scale_bytes, torch.Tensor):
        raise TypeError(f"the scales are {scale_bytes!r}, not a tensor\n  fix: quantize with return_meta_tensor=True")
    if scale_bytes.dim() == 2 and 0 <= group_count <= len(scale_bytes):
        if scale_bytes.dtype == torch.float32 and scale_bytes.shape[1] >= 1:
            return scale_bytes[:group_count, :1]
        if scale_bytes.element_size() == 1 and scale_bytes.shape[1] >= _SCALE_BYTES:
            first = scale_bytes[:group_count, :_SCALE_BYTES]
            if first.stride(1) != 1 or first.stride(0) % _SCALE_BYTES or first.storage_offset() % _SCALE_BYTES:
                first = first.clone(memory_format=torch.contiguous_format)
            return first.view(torch.float32)
    raise ValueError(
        f"the scales are {scale_bytes.dtype} {list(scale_bytes.shape)}, but {group_count} groups need "
        f"uint8 [{group_count}, 4] or float32 [{group_count}, 1]"
    )
