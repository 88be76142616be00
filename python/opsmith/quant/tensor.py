"""`QuantizedTensor`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from opsmith.quant import file_format
from opsmith.quant.formats import Format, check_float_type, find_format, load_op, whole_number
from opsmith.quant.rows import Rows, expand, pick_codes, resolve

Device = torch.device | str | int

_PICKLE_VERSION = 1


def _check(name: str, tensor: object, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    if isinstance(tensor, torch.Tensor):
        if tensor.dtype == dtype and tensor.shape == shape and tensor.device == device:
            return tensor
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    else:
        found = "missing" if tensor is None else f"a {type(tensor).__name__}"
    raise ValueError(f"{name} is {found}, and must be a {dtype} {list(shape)} tensor on {device}")


class QuantizedTensor:
    """Packed codes, their scales, and the shape and type that they stand for. `quantize` makes one.

    The constructor is for parts made elsewhere. It checks that they fit, and copies only those that are not contiguous.
    """

    # The tensors are kept as the ops take them, with the leading axes merged. `_extra` is the offsets or the tensor
    # scale: no format has both.
    __slots__ = ("__weakref__", "_codes", "_dtype", "_extra", "_group_size", "_layout", "_scales", "_shape")

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        *,
        format: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        group_size: int | None = None,
        symmetric: bool = True,
        offsets: torch.Tensor | None = None,
        tensor_scale: torch.Tensor | None = None,
    ) -> None:
        layout = find_format(format, symmetric)
        group_size = layout.group_size(group_size)
        check_float_type("dtype", dtype)
        shape = torch.Size(whole_number("a size in shape", size, 0) for size in shape)
        *leading, columns = shape or (1,)
        groups = -(-columns // group_size)
        device = getattr(codes, "device", torch.device("cpu"))

        def as_rows(name: str, tensor: object, kind: torch.dtype, width: int) -> torch.Tensor:
            checked = _check(name, tensor, kind, (*leading, width), device)
            return checked.detach().contiguous().view(math.prod(leading), width)

        codes = as_rows("codes", codes, torch.uint8, layout.row_bytes(columns))
        scales = as_rows("scales", scales, layout.scale_dtype, groups)
        extra = None
        if not layout.symmetric:
            extra = as_rows("offsets", offsets, torch.float32, groups)
        elif offsets is not None:
            raise ValueError(f"offsets is given, and symmetric {format} has none")
        if layout.has_tensor_scale:
            extra = _check("tensor_scale", tensor_scale, torch.float32, (), device).detach()
        elif tensor_scale is not None:
            raise ValueError(f"tensor_scale is given, and {format} has none")
        self._fill(layout, group_size, shape, dtype, codes, scales, extra)

    def _fill(
        self,
        layout: Format,
        group_size: int,
        shape: torch.Size,
        dtype: torch.dtype,
        codes: torch.Tensor,
        scales: torch.Tensor,
        extra: torch.Tensor | None,
    ) -> None:
        self._layout, self._group_size, self._shape, self._dtype = layout, group_size, shape, dtype
        self._codes, self._scales, self._extra = codes, scales, extra

    @classmethod
    def _trusting(cls, *fields: Any) -> QuantizedTensor:
        """For what an op has just written: checking it would cost more than a small call does."""
        made = cls.__new__(cls)
        made._fill(*fields)
        return made

    def _with_leading_axes(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(*self._shape[:-1], tensor.shape[1])

    @property
    def codes(self) -> torch.Tensor:
        """uint8 `[*leading axes, bytes of a row]`."""
        return self._with_leading_axes(self._codes)

    @property
    def scales(self) -> torch.Tensor:
        """`[*leading axes, groups]`: uint8 in the MX formats and nvfp4, otherwise float32."""
        return self._with_leading_axes(self._scales)

    @property
    def offsets(self) -> torch.Tensor | None:
        return None if self._extra is None or self.symmetric else self._with_leading_axes(self._extra)

    @property
    def tensor_scale(self) -> torch.Tensor | None:
        return self._extra if self._layout.has_tensor_scale else None

    @property
    def format(self) -> str:
        return self._layout.name

    @property
    def symmetric(self) -> bool:
        return self._layout.symmetric

    @property
    def group_size(self) -> int:
        return self._group_size

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        """That of the tensor that was quantized."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._codes, self._scales, self._extra) if part is not None)

    def dequantize(
        self, dtype: torch.dtype | None = None, *, rows: Rows | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The values, or those of `x[rows]` alone. Their type is `dtype`, or else `out`'s, or else the original's."""
        if dtype is None:
            dtype = out.dtype if isinstance(out, torch.Tensor) else self._dtype
        check_float_type("the result's dtype", dtype)
        codes, scales, extra, shape, device = self._codes, self._scales, self._extra, self._shape, self.device
        chosen = None
        if rows is not None:
            if not shape:
                raise IndexError("a tensor with no axes has no rows\n  fix: leave rows out")
            index = resolve(rows, shape[0], device)
            shape = index.shape + shape[1:]
            if len(self._shape) > 1:
                chosen = expand(index, math.prod(self._shape[1:-1]))
            else:
                codes, scales, extra = self._pick_values(index.reshape(-1))

        if out is None:
            out = torch.empty(size=shape, dtype=dtype, device=device)
        elif not _check("out", out, dtype, shape, device).is_contiguous():
            raise ValueError("out is not contiguous\n  fix: decode into a new tensor, and copy that")
        if out.numel() == 0:
            return out
        target = out.view(-1, 1) if rows is not None and chosen is None else out
        load_op(self._layout.op_name).decode(self._layout.code, codes, scales, extra, self._group_size, chosen, target)
        return out

    def _pick_values(self, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """A vector's first axis is also its last, so each chosen value becomes a row."""
        groups, offsets = columns[:, None] // self._group_size, self.offsets
        extra = self._extra if offsets is None else offsets[groups]
        return pick_codes(self.codes, columns, self._layout.bits), self.scales[groups], extra

    def to(self, device: Device) -> QuantizedTensor:
        if isinstance(device, torch.dtype):
            raise TypeError(f"`to` takes a device, not {device}\n  fix: call dequantize({device})")
        codes = self._codes.to(torch.device(device))
        if codes is self._codes:
            return self
        scales, extra = self._scales.to(codes.device), None if self._extra is None else self._extra.to(codes.device)
        return self._trusting(self._layout, self._group_size, self._shape, self._dtype, codes, scales, extra)

    def cpu(self) -> QuantizedTensor:
        return self.to("cpu")

    def cuda(self, device: Device = "cuda") -> QuantizedTensor:
        return self.to(device)

    def save(self, path: str | os.PathLike[str]) -> None:
        file_format.write({"tensor": self}, path)

    @staticmethod
    def load(path: str | os.PathLike[str], device: Device = "cpu") -> QuantizedTensor:
        entries = list(file_format.read(path, torch.device(device), QuantizedTensor).values())
        if len(entries) != 1 or not isinstance(entries[0], QuantizedTensor):
            quantized = sum(isinstance(entry, QuantizedTensor) for entry in entries)
            raise ValueError(
                f"{os.fspath(path)!r} holds {quantized} quantized and {len(entries) - quantized} plain tensors, "
                "not a single quantized one\n  fix: read it with opsmith.quant.load"
            )
        return entries[0]

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, so that a pickle depends on no private name and is checked when read."""
        return {name: getattr(self, name) for name in file_format.ATTRIBUTES} | {"version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        # The first release wrote no number.
        if (version := arguments.pop("version", 1)) != _PICKLE_VERSION:
            raise ValueError(
                f"the pickled QuantizedTensor has format version {version!r}, and this opsmith reads "
                f"{_PICKLE_VERSION}\n  fix: upgrade opsmith"
            )
        QuantizedTensor.__init__(self, **arguments)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(format={self.format!r}, {'' if self.symmetric else 'symmetric=False, '}"
            f"group_size={self._group_size}, shape={list(self._shape)}, dtype={self._dtype}, device='{self.device}')"
        )


# Its state is plain values that the constructor checks, so torch.load may read it without trusting the file.
if hasattr(torch.serialization, "add_safe_globals"):
    torch.serialization.add_safe_globals([QuantizedTensor])
