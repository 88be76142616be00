"""The memory behind one stored weight, which all its views share."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith.quant import QuantizedTensor, quantize
from opsmith.quant.encoding import quantize_calibrated
from opsmith.quant.formats import FLOAT_TYPES, aligned, find_format, load_op

SIXTEEN_BITS = {"float16": torch.float16, "bfloat16": torch.bfloat16}
QUANTIZED = ("fp8_e4m3", "fp6_e3m2", "int8", "int4")
# What codes a matrix gets, where they are not the quantizers' of the same name.
_CODES = {"int4": "int4_zero_point"}
# The share of an edit that must survive rounding, in each row.
_LEAST_KEPT = 0.9
# The share of values that must be over a quarter step from a code. Of values that were never quantized, half are.
_LEAST_BETWEEN_CODES = 0.4


def is_finite(values: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """After a cast to `dtype`. It makes no temporary of the tensor's size."""
    return values.numel() == 0 or bool(torch.stack([values.amin(), values.amax()]).to(dtype).isfinite().all())


def _as_floats(rows: Tensor) -> Tensor:
    return aligned(rows.detach() if rows.dtype in FLOAT_TYPES else rows.detach().float())


def _quantized(rows: Tensor, like: QuantizedTensor, scales: Tensor | None = None) -> QuantizedTensor:
    """With zero points, a group keeps its range in `scales` if that still suits its values."""
    with torch.inference_mode(False):
        encoded = quantize(_as_floats(rows), like.format, like.group_size)
        if scales is not None and find_format(like.format, symmetric=True).has_zero_points:
            parts = (like.group_size, encoded.codes, encoded.scales.copy_(scales))
            load_op("quantizer").encode_again(like.format, _as_floats(rows), *parts)
        return encoded


def _with_parts(like: QuantizedTensor, codes: Tensor, scales: Tensor) -> QuantizedTensor:
    shape = (*codes.shape[:-1], like.shape[-1])
    return QuantizedTensor(codes, scales, format=like.format, shape=shape, dtype=like.dtype, group_size=like.group_size)


def _encoded(rows: Tensor, format: str, hessian: Any) -> QuantizedTensor:
    if hessian is None:
        return quantize(rows, format)
    if rows.dim() == 2:
        return quantize_calibrated(aligned(rows), format, hessian)
    each = [_encoded(expert, format, own) for expert, own in zip(rows, hessian, strict=True)]
    return _with_parts(each[0], torch.stack([x.codes for x in each]), torch.stack([x.scales for x in each]))


class Store:
    """`matrix` is [outputs, inputs] and row-major, in 16 bits or as codes. It stands for a contiguous weight of
    `dtype`, which is [inputs, outputs] if it is `transposed`. A layer's experts may be one weight, with an axis
    in front. Rows are then whole experts.

    Once `format` is None, `matrix` is that weight itself.
    """

    # For codes from a checkpoint with desc_act: int32, the input that each column of `matrix` belongs to.
    input_order: Tensor | None = None
    # For one expert's codes: the codes and scales of all its layer's, of which they may be a part.
    gathered: tuple[Tensor, ...] = ()

    def __init__(self, matrix: Tensor | QuantizedTensor, format: str | None, transposed: bool, dtype: torch.dtype):
        self.matrix, self.format, self.transposed, self.dtype = matrix, format, transposed, dtype

    @staticmethod
    def of(weight: Tensor, format: str, *, transposed: bool, hessian: Any = None) -> Store:
        """`hessian` is the quantizer op's, of the inputs that int4 is to suit. Experts have an iterator of them."""
        rows = weight.detach().t() if transposed else weight.detach()
        with torch.inference_mode(False):
            if format not in QUANTIZED:
                narrow = torch.empty(rows.shape, dtype=SIXTEEN_BITS[format], device=rows.device).copy_(rows)
                return Store(narrow, format, transposed, weight.dtype)
            rows, name = _as_floats(rows), _CODES.get(format, format)
            codes = _encoded(rows, name, hessian)
        return Store.of_codes(codes, transposed=transposed, dtype=weight.dtype)

    @staticmethod
    def of_codes(codes: QuantizedTensor, *, transposed: bool, dtype: torch.dtype) -> Store:
        """They are [outputs, inputs], and are not copied."""
        return Store(codes, codes.format.removesuffix("_zero_point"), transposed, dtype)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.matrix, QuantizedTensor)

    @property
    def layout(self) -> object:
        """What equal layouts have in common, beside the shape."""
        matrix = self.matrix
        return (matrix.format, matrix.group_size) if isinstance(matrix, QuantizedTensor) else matrix.dtype

    def tensors(self) -> list[Tensor]:
        return [self.matrix.codes, self.matrix.scales] if isinstance(self.matrix, QuantizedTensor) else [self.matrix]

    def geometry(self) -> Tensor:
        """A tensor with the weight's type, shape and strides, and no memory."""
        if isinstance(self.matrix, Tensor) and self.format is None:
            return self.matrix
        return torch.empty(self.matrix.shape[:: -1 if self.transposed else 1], dtype=self.dtype, device="meta")

    def converted(self, dtype: torch.dtype, device: torch.device) -> Store:
        """A copy. Codes stay codes, and 16 bits follow a cast to the other 16-bit type."""
        matrix, format = self.matrix, self.format
        with torch.inference_mode(False):
            if isinstance(matrix, QuantizedTensor):
                moved = matrix.to(device)
                store = Store(copy.deepcopy(moved) if moved is matrix else moved, format, self.transposed, dtype)
                store.input_order = None if self.input_order is None else self.input_order.to(device)
                return store
            if format is not None:
                format = next((name for name, each in SIXTEEN_BITS.items() if each == dtype), format)
            copied = matrix.to(device, dtype if format is None else SIXTEEN_BITS[format], copy=True)
        return Store(copied, format, self.transposed, dtype)

    def rows_under(self, *views: Tensor) -> slice:
        """Rows of the weight that hold all of these views. Only a row-major one is decoded in part."""
        if self.format is None or self.transposed or self.matrix.device.type == "meta":
            return slice(0, None)
        firsts = [int(view.storage_offset()) for view in views]
        reaches = [sum(max(size - 1, 0) * step for size, step in zip(v.shape, v.stride(), strict=True)) for v in views]
        last = max(first + reach for first, reach in zip(firsts, reaches, strict=True))
        rows, columns = self.matrix.shape[0], math.prod(self.matrix.shape[1:])
        return slice(min(min(firsts) // columns, rows - 1), min(last // columns + 1, rows))

    def decode(self, rows: slice = slice(0, None)) -> Tensor:
        """A contiguous copy of these rows of the weight. Without a format it is the weight's own memory."""
        matrix = self.matrix
        if isinstance(matrix, Tensor):
            if self.format is None:
                return matrix
            values = matrix.t() if self.transposed else matrix[rows]
            return values.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        if matrix.device.type == "meta":
            return self.geometry()
        whole = rows.indices(matrix.shape[0])[:2] == (0, matrix.shape[0])
        values = self._by_input(matrix.dequantize(self._decoded_dtype(), rows=None if whole else rows))
        return values.t().contiguous() if self.transposed else values

    def _by_input(self, decoded: Tensor) -> Tensor:
        """Decoded rows of the codes, as rows of the weight."""
        if self.input_order is not None:
            decoded = decoded.index_select(-1, self.input_order.argsort())
        return decoded.to(self.dtype)

    def _decoded_dtype(self) -> torch.dtype:
        return self.dtype if self.dtype in FLOAT_TYPES else torch.float32

    def look_up(self, ids: Tensor) -> Tensor:
        """Rows of a row-major weight. On a GPU there is no wait, where `dequantize` would read the ids back."""
        matrix = self.matrix
        if isinstance(matrix, Tensor):
            return torch.embedding(matrix, ids).to(self.dtype)
        if ids.is_cpu and ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < matrix.shape[0]:
            raise IndexError(f"a token is out of range for an embedding of {matrix.shape[0]} rows")
        layout = find_format(matrix.format, symmetric=True)
        out = torch.empty((*ids.shape, matrix.shape[1]), dtype=self._decoded_dtype(), device=ids.device)
        if ids.numel():
            rows = ids.long().contiguous().view(-1)
            load_op(layout.op_name).decode(layout.code, matrix.codes, matrix.scales, None, matrix.group_size, rows, out)
        return self._by_input(out)

    def copy_codes(self, other: Store) -> None:
        """Of a matrix of the same shape and format, whose groups and zero points may differ."""
        if self.layout == other.layout and self.input_order is other.input_order:
            for own, given in zip(self.tensors(), other.tensors(), strict=True):
                own.copy_(given)
        else:
            copied = other.converted(self.dtype, self.matrix.device)
            self.matrix, self.input_order = copied.matrix, copied.input_order

    def widen(self) -> None:
        with torch.inference_mode(False):
            self.matrix, self.format, self.input_order = self.decode(), None, None

    def assign(self, rows: slice, values: Tensor) -> None:
        """Makes these rows of the weight `values`, or raises and changes nothing.

        Values that 16 bits cannot hold exactly widen the weight to its own type.
        """
        matrix = self.matrix
        if matrix.device.type == "meta" or values is matrix:
            return
        values = values.to(matrix.device)
        if isinstance(matrix, QuantizedTensor):
            return self._quantize_changes(matrix, rows, values)
        if self.format is not None and torch.equal((narrow := values.to(matrix.dtype)).to(values.dtype), values):
            (matrix.t() if self.transposed else matrix[rows]).copy_(narrow)
        else:
            self.widen()
            self.decode()[rows].copy_(values)

    def _quantize_changes(self, matrix: QuantizedTensor, rows: slice, values: Tensor) -> None:
        old = self.decode(rows)
        old, new = (old.t(), values.t()) if self.transposed else (old, values)
        first, codes, scales = rows.start * math.prod(old.shape[1:-1]), *(x.flatten(0, -2) for x in self.tensors())
        old, new = old.flatten(0, -2), new.flatten(0, -2)
        if self.input_order is not None:
            old, new = old.index_select(1, self.input_order), new.index_select(1, self.input_order)
        # The other rows keep their codes: quantizing decoded values again can change a scale.
        changed = (new != old).any(dim=1).nonzero().squeeze(1)
        if not len(changed):
            return
        old, new, changed = old[changed].float(), new[changed], changed + first
        encoded = quantize_finite(new, matrix, scales[changed])
        wanted, got = new.float() - old, encoded.dequantize(self._decoded_dtype()).float() - old
        kept = (got * wanted).sum(dim=1) / wanted.square().sum(dim=1)
        # The values that a row was quantized from differ from it nearly everywhere, and give the same scales again.
        is_source = (encoded.scales == scales[changed]).all(dim=1) & ~got.any(dim=1)
        is_source &= (wanted != 0).float().mean(dim=1) > 0.5
        # A range with a zero point outlasts a far smaller change too.
        is_source &= wanted.abs().amax(dim=1) > encoded.scales.abs().median(dim=1).values / 4
        least = kept.masked_fill(is_source, 1).nan_to_num(1).min().item()
        if least < _LEAST_KEPT and not _lie_between_codes(new.float(), encoded):
            raise RuntimeError(
                f"this edit is too small for {self.format} weights: rounding would keep {max(least, 0):.0%} of it in "
                "some row\n  fix: edit the model before it is quantized, or call opsmith.restore(model) first"
            )
        codes[changed], scales[changed] = encoded.codes, encoded.scales


def _lie_between_codes(values: Tensor, encoded: QuantizedTensor) -> bool:
    """Whether they are values in their own right, as a checkpoint's are, and not decoded ones with a small change.

    Doubling a value's rounding error takes it to another code if it was over a quarter step.
    """
    rounded = encoded.dequantize(torch.float32)
    errors = values - rounded
    if find_format(encoded.format, symmetric=True).has_zero_points:
        # The search would find other ranges.
        steps = encoded.scales.abs().repeat_interleave(encoded.group_size, dim=1)[:, : values.shape[1]]
        are_between = errors.abs() > steps / 4
    else:
        moves = _quantized(rounded + 2 * errors, encoded).dequantize(torch.float32) - rounded
        are_between = moves * errors > errors.square()
    return bool(are_between.sum() >= _LEAST_BETWEEN_CODES * values.count_nonzero())


def quantize_finite(rows: Tensor, like: QuantizedTensor, scales: Tensor | None = None) -> QuantizedTensor:
    if not is_finite(rows):
        raise ValueError("the new values hold NaN or infinity, which quantized weights cannot store")
    return _quantized(rows, like, scales)


def _own_storage(part: Tensor) -> Tensor:
    """The same memory. A copy or a pickle of a view would take all that it is a view of."""
    start = int(part.storage_offset()) * part.element_size()
    return part.new_empty(0).set_(part.untyped_storage()[start : start + part.nbytes], 0, part.shape, part.stride())


def gathered_codes(stores: Sequence[Store]) -> tuple[Tensor, ...]:
    """The codes and the scales of these experts, as one tensor each. It moves them there, unless they lie so."""
    like: Any = stores[0].matrix
    if any((x.layout, x.matrix.shape) != (stores[0].layout, like.shape) or x.input_order is not None for x in stores):
        raise ValueError("the experts' codes differ in shape or groups, or have desc_act's order")
    parts, whole = list(zip(*map(Store.tensors, stores), strict=True)), stores[0].gathered
    if [[each.data_ptr() for each in part] for part in parts] == [[each.data_ptr() for each in part] for part in whole]:
        return whole
    if any(each.is_cpu and each.is_shared() for each in parts[0]):
        raise ValueError("the experts' codes lie apart in shared memory")
    with torch.inference_mode(False):
        whole = tuple(map(torch.stack, parts))
        for store, codes, scales in zip(stores, *whole, strict=True):
            store.matrix, store.gathered = _with_parts(like, _own_storage(codes), _own_storage(scales)), whole
    return whole
