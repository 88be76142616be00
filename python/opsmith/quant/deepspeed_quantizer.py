"""DeepSpeed's `quantizer` module, with its names, arguments and results. See docs/deepspeed-integer-layouts.md."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith.loader import load
from opsmith.quant.formats import aligned
from opsmith.quant.seeds import ROUND_TO_NEAREST, draw_seed, taking


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric = QuantizationType.Symmetric
Asymmetric = QuantizationType.Asymmetric


@functools.cache
def _op() -> Any:
    return load("quantizer")


def _is_asymmetric(kind: QuantizationType) -> bool:
    return QuantizationType(kind) is Asymmetric


def _values_per_byte(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, but is {bits}")
    return 8 // bits


def _shrunk(tensor: Tensor, factor: int, reason: str) -> Sequence[int]:
    *outer, last = tensor.shape or (1,)
    if last % factor:
        raise ValueError(
            f"the last axis has size {last}, but must be a multiple of {factor} {reason}\n"
            "  fix: flatten or pad the tensor"
        )
    return (*outer, last // factor)


def _outputs(like: Tensor, shape: Sequence[int], groups: int, kind: QuantizationType) -> list[Tensor]:
    # The op refuses a negative number of groups, in better words than torch would.
    params = like.new_empty((max(groups, 0), 1 + _is_asymmetric(kind)), dtype=torch.float32)
    return [like.new_empty(shape, dtype=torch.int8), params]


def _in_place(tensor: Tensor | None, change: Callable[[Tensor | None], object]) -> None:
    if tensor is None or tensor.is_contiguous():
        change(tensor)
    else:
        dense = tensor.detach().contiguous()
        change(dense)
        tensor.detach().copy_(dense)


def quantize(x: Tensor, groups: int, bits: int, kind: QuantizationType) -> list[Tensor]:
    """The int8 codes, in the shape of `x` with its last axis halved for 4 bits, and each group's step and offset."""
    outputs = _outputs(x, _shrunk(x, _values_per_byte(bits), "for 4-bit codes"), groups, kind)
    _op().deepspeed_encode(aligned(x).contiguous(), None, 0.0, groups, bits, _is_asymmetric(kind), 1, 1, 1, *outputs)
    return outputs


def _decode(
    codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType, dtype: torch.dtype
) -> Tensor:
    *outer, last = codes.shape or (1,)
    out = codes.new_empty((*outer, last * _values_per_byte(bits)), dtype=dtype)
    _op().deepspeed_decode(codes.contiguous(), params.contiguous(), groups, bits, _is_asymmetric(kind), out)
    return out


def dequantize(codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType) -> Tensor:
    return _decode(codes, params, groups, bits, kind, torch.float16)


def dequantize_fp32(codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType) -> Tensor:
    return _decode(codes, params, groups, bits, kind, torch.float32)


def loco_swizzle_quant(
    x: Tensor,
    error: Tensor | None,
    error_beta: float,
    groups: int,
    bits: int,
    kind: QuantizationType,
    pipeline: int,
    nodes: int,
    devices_per_node: int,
) -> list[Tensor]:
    """`swizzle_quant` of `x + error`. `error` is in the order of the output, and is updated in place."""
    outputs = _outputs(x, (x.numel() // _values_per_byte(bits),), groups, kind)
    settings = (error_beta, groups, bits, _is_asymmetric(kind), pipeline, nodes, devices_per_node)
    _in_place(error, lambda dense: _op().deepspeed_encode(aligned(x).contiguous(), dense, *settings, *outputs))
    return outputs


def swizzle_quant(
    x: Tensor, groups: int, bits: int, kind: QuantizationType, pipeline: int, nodes: int, devices_per_node: int
) -> list[Tensor]:
    """`quantize` with flat codes, and with the groups in the order in which ZeRO++ sends them."""
    return loco_swizzle_quant(x, None, 0.0, groups, bits, kind, pipeline, nodes, devices_per_node)


def loco_quantized_reduction(
    codes: Tensor,
    params: Tensor,
    error: Tensor | None,
    error_beta: float,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> list[Tensor]:
    """`quantized_reduction` with `error` added to the sum, and updated in place."""
    outputs = _outputs(codes, _shrunk(codes, max(devices_per_node, 1), "(devices_per_node)"), out_groups, kind)
    inputs = (codes.contiguous(), params.contiguous())
    settings = (error_beta, in_groups, out_groups, bits, _is_asymmetric(kind), devices_per_node)
    _in_place(error, lambda dense: _op().deepspeed_reduce(*inputs, dense, *settings, *outputs))
    return outputs


def quantized_reduction(
    codes: Tensor,
    params: Tensor,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> list[Tensor]:
    """Cuts `codes` into `devices_per_node` equal parts, and quantizes their sum."""
    return loco_quantized_reduction(codes, params, None, 0.0, in_groups, out_groups, bits, kind, devices_per_node)


def _round(x: Tensor, groups: int, bits: int, *, asymmetric: bool, stochastic: bool) -> Tensor:
    seed = draw_seed(x.device) if stochastic else ROUND_TO_NEAREST
    _in_place(x, lambda dense: taking(seed, _op(), "deepspeed_round")(dense, groups, bits, asymmetric, seed))
    return x


# The type in a name does not matter here: the op goes by the tensor's own.
ds_quantize_fp32 = ds_quantize_fp16 = functools.partial(_round, asymmetric=False, stochastic=False)
ds_quantize_asym_fp32 = ds_quantize_asym_fp16 = functools.partial(_round, asymmetric=True, stochastic=False)
ds_sr_quantize_fp32 = ds_sr_quantize_fp16 = functools.partial(_round, asymmetric=False, stochastic=True)
ds_sr_quantize_asym_fp32 = ds_sr_quantize_asym_fp16 = functools.partial(_round, asymmetric=True, stochastic=True)


def _decode_unsigned(
    codes: Tensor, scales: Tensor, minima: Tensor, groups: int, group_size: int, *, bits: int
) -> Tensor:
    if groups < 0 or group_size < 0:
        raise ValueError(f"groups and group_size must not be negative, but are {groups} and {group_size}")
    out = codes.new_empty((groups, group_size), dtype=torch.float16)
    _op().deepspeed_decode_unsigned(codes.contiguous(), scales.contiguous(), minima.contiguous(), groups, bits, out)
    return out


dequantize_int4_to_half_experimental = functools.partial(_decode_unsigned, bits=4)
dequantize_int8_to_half_experimental = functools.partial(_decode_unsigned, bits=8)
