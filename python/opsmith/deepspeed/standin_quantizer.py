"""The stand-in's `deepspeed.ops.fp_quantizer`."""

from typing import Any

import torch
from torch import Tensor

from opsmith.quant import deepspeed_fp_quantizer as op

_SCALE_BYTES = 4
# Only with 8 bits has the caller a choice.
_MANTISSA_BITS = {12: 4, 6: 2, 4: 1}


class FP_Quantize:
    """Takes a config with a `group_size`, or the size itself as DeepSpeed did up to 0.16.3.

    It remembers the shape and type of the last tensor that it quantized.
    """

    def __init__(self, quantization_config: Any = None, *, group_size: int = 512) -> None:
        given = group_size if quantization_config is None else quantization_config
        self.group_size = getattr(given, "group_size", given)
        if not isinstance(self.group_size, int) or self.group_size < 1:
            raise ValueError(f"the group size is {self.group_size!r}\n  fix: pass a positive integer")
        self.orig_dtype: torch.dtype | None = None
        self.orig_shape = torch.Size()
        self.num_groups = 0
        self.scale: Any = None

    def quantize(
        self,
        input: Tensor,
        q_bits: int = 8,
        q_mantisa_bits: int = 3,
        stochastic_mode: bool = False,
        return_meta_tensor: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if return_meta_tensor and (q_bits != 8 or input.numel() % self.group_size):
            raise ValueError(
                f"return_meta_tensor needs 8 bits and whole groups, but got {q_bits} bits and {input.numel()} values "
                f"in groups of {self.group_size}\n  fix: leave it out, and keep the packed rows"
            )
        mantissa_bits = _MANTISSA_BITS.get(q_bits, q_mantisa_bits)
        packed = op.empty_rows(input, self.group_size, q_bits, mantissa_bits)
        op.quantize(packed, input, self.group_size, stochastic_mode, q_bits, mantissa_bits)
        self.orig_dtype, self.orig_shape, self.num_groups = input.dtype, input.shape, len(packed)
        self.scale = packed[:, -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
        if return_meta_tensor:
            return packed[:, :-_SCALE_BYTES].contiguous().view(input.shape), self.scale
        return packed

    def get_scales(self) -> Tensor:
        return op.get_scales(self.scale, self.num_groups)

    def to(self, *args: Any, **kwargs: Any) -> None:
        if self.scale is not None:
            self.scale = self.scale.to(*args, **kwargs)

    def dequantize(
        self,
        input_q: Tensor,
        fp_out: Tensor | None = None,
        q_bits: int = 8,
        q_mantisa_bits: int = 3,
        scale: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(self.orig_shape, input_q) if fp_out is None else fp_out
        op.dequantize(out, self._packed(input_q, scale), *self._layout(q_bits, q_mantisa_bits))
        return out

    def selective_dequantize(
        self,
        input_q: Tensor,
        indexes: Tensor,
        fp_out: Tensor | None = None,
        q_bits: int = 8,
        q_mantisa_bits: int = 3,
        scale: Tensor | None = None,
    ) -> Tensor:
        out = self._empty((len(indexes), *self.orig_shape[1:]), input_q) if fp_out is None else fp_out
        op.selective_dequantize(out, self._packed(input_q, scale), indexes, *self._layout(q_bits, q_mantisa_bits))
        return out

    def _empty(self, shape: tuple[int, ...], codes: Tensor) -> Tensor:
        if self.orig_dtype is None:
            raise RuntimeError("the result's shape and type are unknown\n  fix: call quantize first, or pass fp_out")
        return codes.new_empty(shape, dtype=self.orig_dtype)

    def _packed(self, codes: Tensor, scale: Tensor | None) -> Tensor:
        return codes if scale is None else torch.cat([codes.reshape(-1, self.group_size), scale], dim=1)

    def _layout(self, bits: int, mantissa_bits: int) -> tuple[int, int, int]:
        mantissa_bits = _MANTISSA_BITS.get(bits, mantissa_bits)
        return self.group_size, mantissa_bits, bits - 1 - mantissa_bits
