"""A parameter that holds codes, and that torch sees as the matrix which they decode to."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from opsmith.quant import QuantizedTensor, quantize
from opsmith.quant.formats import FLOAT_TYPES, find_format, load_op

_PICKLE_VERSION = 1
_aten = torch.ops.aten
# Other writes compute from the old value, and rounding would swallow a small change.
_ASSIGNMENTS = (
    "copy_",
    "fill_",
    "zero_",
    "masked_fill_",
    "index_fill_",
    "index_copy_",
    "index_put_",
    "_index_put_impl_",
)


def is_finite(values: Tensor) -> bool:
    """As float32, which the scales are. It makes no temporary of the tensor's size."""
    return values.numel() == 0 or bool(torch.stack([values.amin(), values.amax()]).float().isfinite().all())


def _encode(rows: Tensor, format: str) -> QuantizedTensor:
    with torch.inference_mode(False):
        return quantize(rows.detach() if rows.dtype in FLOAT_TYPES else rows.detach().float(), format)


def _encode_assigned(rows: Tensor, format: str) -> QuantizedTensor:
    if not is_finite(rows):
        raise ValueError(f"the new values hold NaN or infinity, which {format} weights cannot store")
    return _encode(rows, format)


class QuantizedWeight(Tensor):
    """`quantized` is [outputs, inputs]. The tensor is a view of its decoded values, and has no memory of its own.

    A view of one is another, so that no write can end in a temporary. Any other result is a plain tensor.
    """

    quantized: QuantizedTensor
    codes: Tensor  # quantized.codes, at hand for the watch
    transposed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = False) -> nn.Parameter:  # type: ignore[misc]
        """accelerate moves a parameter by calling its class as it would `nn.Parameter`."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def over(cls, quantized: QuantizedTensor, transposed: bool, like: Tensor) -> QuantizedWeight:
        """Takes the type, shape and strides of `like`."""
        # Given strides by position, torch 2.1 ignores the device.
        made: QuantizedWeight = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=quantized.device,
        )
        made.quantized, made.codes, made.transposed = quantized, quantized.codes, transposed
        return made

    def is_whole(self) -> bool:
        rows, columns = self.quantized.shape
        whole = ((columns, rows), (1, columns)) if self.transposed else ((rows, columns), (columns, 1))
        return (self.shape, self.stride()) == whole

    def decoded(self) -> Tensor:
        return self._within(*self._decode_rows())

    def _decode_rows(self) -> tuple[Tensor, int]:
        """The rows that this view reaches into, and the number of the first."""
        rows, columns = self.quantized.shape
        start = int(self.storage_offset())
        last = start + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        span = slice(start // columns, last // columns + 1) if self.numel() else slice(0, 0)
        if self.is_meta:
            return torch.empty((rows, columns), dtype=self.dtype, device="meta"), 0
        values = self.quantized.dequantize(self._decoded_dtype(), rows=None if span == slice(0, rows) else span)
        return values.to(self.dtype), span.start

    def _decoded_dtype(self) -> torch.dtype:
        return self.dtype if self.dtype in FLOAT_TYPES else torch.float32

    def _within(self, rows: Tensor, first: int) -> Tensor:
        return rows.as_strided(self.shape, self.stride(), self.storage_offset() - first * rows.shape[1])

    def _look_up(self, ids: Tensor) -> Tensor:
        """One kernel and no wait, where `dequantize` would read the ids back to check them."""
        quantized, layout = self.quantized, find_format(self.quantized.format, symmetric=True)
        if ids.is_cpu and ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < len(self.codes):
            raise IndexError(f"a token is out of range for an embedding of {len(self.codes)} rows")
        out = torch.empty((*ids.shape, quantized.shape[1]), dtype=self._decoded_dtype(), device=ids.device)
        if ids.numel():
            rows = ids.long().contiguous().view(-1)
            decode = load_op(layout.op_name).decode
            decode(layout.code, self.codes, quantized.scales, None, quantized.group_size, rows, out)
        return out.to(self.dtype)

    def _view(self, operator: Any, args: Any, kwargs: Any) -> Any:
        views = operator(self._within(_stand_in(self.quantized, self.dtype), 0), *args, **kwargs)
        if isinstance(views, Tensor) and views.dtype != self.dtype:
            return operator(self.decoded(), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            return tree_map_only(Tensor, lambda view: self.over(self.quantized, self.transposed, view), views)

    def _is_stored_as(self, other: object) -> bool:
        if not (isinstance(other, QuantizedWeight) and self.is_whole() and other.is_whole()):
            return False
        own, theirs = ((each.quantized.format, each.transposed, each.shape) for each in (self, other))
        return own == theirs

    def _assign(self, operator: Any, args: Any, kwargs: Any) -> QuantizedWeight:
        # Quantizing the decoded values would change the scales.
        if operator is _aten.copy_.default and self._is_stored_as(args[0]):
            self.codes.copy_(args[0].codes)
            self.quantized.scales.copy_(args[0].quantized.scales)
            return self
        rows, first = self._decode_rows()
        operator(self._within(rows, first), *_plain(args), **_plain(kwargs))
        if not self.is_meta:
            new = _encode_assigned(rows, self.quantized.format)
            self.codes[first : first + len(rows)] = new.codes
            self.quantized.scales[first : first + len(rows)] = new.scales
        return self

    def _converted(self, dtype: torch.dtype, device: torch.device) -> QuantizedWeight:
        with torch.inference_mode(False):
            moved = self.quantized.to(device)
            return _whole(copy.deepcopy(moved) if moved is self.quantized else moved, self.transposed, dtype)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        weight = args[0] if args and isinstance(args[0], cls) else None
        if weight is not None and operator is _aten.embedding.default and _can_look_up(weight, args[1]):
            return weight._look_up(args[1])
        # Under inference_mode the likes of `to` and `reshape` arrive whole.
        if (parts := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        if weight is not None:
            if operator.overloadpacket.__name__ in _ASSIGNMENTS:
                return weight._assign(operator, args[1:], kwargs)
            if operator.is_view:
                return weight._view(operator, args[1:], kwargs)
            dtype = kwargs.get("dtype") or weight.dtype
            stays_codes = dtype.is_floating_point and kwargs.get("memory_format") in (None, torch.preserve_format)
            if operator is _aten._to_copy.default and weight.is_whole() and stays_codes:
                return weight._converted(dtype, kwargs.get("device") or weight.device)
        _refuse_writes(operator, args, kwargs)
        return operator(*_plain(args), **_plain(kwargs))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """`Module.to` and `resize_token_embeddings` come through here."""
        if not (isinstance(new, QuantizedWeight) and new.is_whole() and new.transposed == self.transposed):
            if new.dim() != 2 or not new.is_floating_point():
                raise ValueError(f"a quantized weight is a matrix of floats, but got {new.dtype} {list(new.shape)}")
            rows = _plain(new.t() if self.transposed else new)
            new = _whole(_encode_assigned(rows, self.quantized.format), self.transposed, new.dtype)
        torch._C._TensorBase.data.__set__(self, new)  # type: ignore[attr-defined]
        self.quantized, self.codes = new.quantized, new.codes

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise RuntimeError(
                f"a weight that is stored as {self.quantized.format} cannot be trained\n"
                "  fix: train the original model, and quantize it afterwards. To load codes with assign=True, first"
                " call model.requires_grad_(False)"
            )

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeight:
        self.requires_grad = requires_grad
        return self

    def share_memory_(self) -> QuantizedWeight:
        self.codes.share_memory_()
        self.quantized.scales.share_memory_()
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a quantized weight has no values in memory to share\n  fix: pass weight.clone()")

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_whole():
            return self.clone().__reduce_ex__(protocol)
        return unpickle, (_PICKLE_VERSION, self.quantized, self.transposed, self.dtype, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self._converted(self.dtype, self.device) if self.is_whole() else self.clone()
        return _frozen(twin) if isinstance(self, nn.Parameter) else twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.quantized.format} codes of {self.decoded()!r}"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 and not self.is_meta else repr(self)


def _stand_in(quantized: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(quantized.shape, dtype=dtype, device="meta")


def _whole(quantized: QuantizedTensor, transposed: bool, dtype: torch.dtype) -> QuantizedWeight:
    with torch.inference_mode(False):
        like = _stand_in(quantized, dtype)
        return QuantizedWeight.over(quantized, transposed, like.t() if transposed else like)


def _frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight, requires_grad=False)


def _plain(values: Any) -> Any:
    return tree_map_only(QuantizedWeight, QuantizedWeight.decoded, values)


def _can_look_up(weight: QuantizedWeight, ids: Tensor) -> bool:
    usable = type(ids) is Tensor and ids.dtype in (torch.int64, torch.int32) and ids.device == weight.device
    return usable and weight.is_whole() and not weight.transposed and not weight.is_meta


def _refuse_writes(operator: Any, args: Any, kwargs: Any) -> None:
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written, _ = tree_flatten(args[index] if index < len(args) else kwargs.get(argument.name))
            if any(isinstance(each, QuantizedWeight) for each in written):
                raise RuntimeError(
                    f"{operator.overloadpacket.__name__} cannot change a quantized weight, where rounding would swallow"
                    " small changes\n  fix: edit the model before it is quantized, or edit weight.clone() and assign"
                    " it with weight.copy_()"
                )


def quantized_parameter(weight: Tensor, format: str, *, transposed: bool) -> nn.Parameter:
    """A `transposed` weight is [inputs, outputs]."""
    rows = weight.detach().t() if transposed else weight
    return _frozen(_whole(_encode(rows, format), transposed, weight.dtype))


def unpickle(version: int, *state: Any) -> Tensor:
    """Saved models name this function."""
    if version != _PICKLE_VERSION:
        raise ValueError(
            f"the file's quantized weights have format version {version}, and this opsmith reads {_PICKLE_VERSION}\n"
            "  fix: upgrade opsmith"
        )
    quantized, transposed, dtype, is_parameter = state
    weight = _whole(quantized, transposed, dtype)
    return _frozen(weight) if is_parameter else weight


# Its arguments are plain values and a QuantizedTensor, so torch.load may call it without trusting the file.
if hasattr(torch.serialization, "add_safe_globals"):
    torch.serialization.add_safe_globals([unpickle])
