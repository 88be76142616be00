"""A parameter whose values opsmith stores, and that torch sees as the matrix which they decode to."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from opsmith.quant import QuantizedTensor
from opsmith.quant.stored import operators
from opsmith.quant.stored.decoded import DecodedWeight, StandInTensor
from opsmith.quant.stored.store import Store, quantize_finite

_PICKLE_VERSION = 2
_aten = torch.ops.aten
_BASE: Any = torch._C._TensorBase


class StoredWeight(StandInTensor):
    """A view of a Store's decoded values, with the stock weight's strides and no memory of its own.

    A view of one is another, so that no write can end in a temporary. Any other result is a plain tensor.
    """

    store: Store
    # What `requires_grad` would be if the weight were not quantized.
    was_trainable = False

    @classmethod
    def _over(cls, store: Store, like: Tensor) -> StoredWeight:
        # Given strides by position, torch 2.1 ignores the device.
        made: StoredWeight = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=store.matrix.device,
        )
        made.store = store
        return made

    @classmethod
    def whole(cls, store: Store) -> StoredWeight:
        with torch.inference_mode(False):
            return cls._over(store, store.geometry())

    @property
    def quantized(self) -> QuantizedTensor:
        """[outputs, inputs], or [experts, outputs, inputs]."""
        if not isinstance(self.store.matrix, QuantizedTensor):
            raise AttributeError("this weight is not quantized")
        if self.store.input_order is not None:
            raise AttributeError("this weight was quantized with desc_act, so its codes are not in its columns' order")
        return self.store.matrix

    def is_whole(self) -> bool:
        whole = self.store.geometry()
        return (self.shape, self.stride(), self.storage_offset()) == (
            whole.shape,
            whole.stride(),
            whole.storage_offset(),
        )

    def decoded(self) -> Tensor:
        rows = self.store.rows_under(self)
        return self._within(self.store.decode(rows), rows)

    def _within(self, values: Tensor, rows: slice = slice(0, None)) -> Tensor:
        """This view of `values`, which are those rows of the weight."""
        skipped = rows.start and rows.start * values.stride(0)
        return values.as_strided(self.shape, self.stride(), self.storage_offset() - skipped)

    def _view(self, operator: Any, args: Any, kwargs: Any) -> Any:
        views = operator(self._within(self.store.geometry()), *args, **kwargs)
        if isinstance(views, Tensor) and views.dtype != self.dtype:
            if self.store.format is None:
                return views
            return operator(self._within(DecodedWeight.of(self.store, self.device)), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            return tree_map_only(Tensor, lambda view: self._over(self.store, view), views)

    def _has_codes_like(self, other: object) -> bool:
        if not (isinstance(other, StoredWeight) and self.store.is_quantized and self.is_whole() and other.is_whole()):
            return False
        own, theirs = ((each.store.format, each.store.transposed, each.shape) for each in (self, other))
        return own == theirs

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        weight = args[0] if args and isinstance(args[0], cls) else None
        if weight is not None and operator is _aten.embedding.default and _can_look_up(weight, args[1]):
            return weight.store.look_up(args[1])
        # Under inference_mode the likes of `to` and `reshape` arrive whole.
        if (parts := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        if weight is not None:
            if operator.is_view:
                return weight._view(operator, args[1:], kwargs)
            # Quantizing the decoded values would change the scales.
            if operator is _aten.copy_.default and weight._has_codes_like(args[1]):
                weight.store.copy_codes(args[1].store)
                return weight
            dtype = kwargs.get("dtype") or weight.dtype
            keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
            stays_stored = keeps_layout and dtype.is_floating_point and dtype.itemsize > 1
            if operator is _aten._to_copy.default and stays_stored and weight.is_whole():
                return cls.whole(weight.store.converted(dtype, kwargs.get("device") or weight.device))
        return _on_decoded_values(operator, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """`Module.to`, `resize_token_embeddings` and peft's merge come through here."""
        if isinstance(new, StoredWeight) and new.is_whole() and new.store.transposed == self.store.transposed:
            store = new.store
        else:
            store = self._store_for(new.decoded() if isinstance(new, StoredWeight) else new.detach())
        _BASE.data.__set__(self, self.whole(store))
        self.store = store

    def _store_for(self, values: Tensor) -> Store:
        old = self.store
        if not isinstance(old.matrix, QuantizedTensor):
            # As with a stock parameter, the given memory becomes the weight's.
            return Store(values.plain() if isinstance(values, DecodedWeight) else values, None, False, values.dtype)
        if values.dim() != self.dim() or not values.is_floating_point():
            raise ValueError(f"a quantized weight is a matrix of floats, but got {values.dtype} {list(values.shape)}")
        if values.shape != self.shape or self.is_meta:
            codes = quantize_finite(values.t() if old.transposed else values, old.matrix)
            return Store(codes, old.format, old.transposed, values.dtype)
        store = old.converted(values.dtype, values.device)
        store.assign(slice(0, None), values)
        return store

    @property
    def requires_grad(self) -> bool:
        return bool(_BASE.requires_grad.__get__(self))

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.store.is_quantized:
            raise RuntimeError(
                f"a weight that is stored as {self.store.format} cannot be trained\n"
                "  fix: call opsmith.restore(model) first. To load codes with assign=True, first"
                " call model.requires_grad_(False)"
            )
        _BASE.requires_grad.__set__(self, wanted)
        self.was_trainable = wanted

    def requires_grad_(self, requires_grad: bool = True) -> StoredWeight:
        self.requires_grad = requires_grad
        return self

    def share_memory_(self) -> StoredWeight:
        # An edit that widened the weight later would reach one process only.
        if not self.store.is_quantized:
            self.store.widen()
        for tensor in self.store.tensors():
            tensor.share_memory_()
        return self

    def data_ptr(self) -> int:
        """accelerate tells tied weights by it. No address is this high, so code that reads there fails at once."""
        return (1 << 62) + (id(self.store) << 12) + int(self.storage_offset())

    def is_shared(self) -> bool:
        return bool(self.store.tensors()[0].is_shared())

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = self.store.format is None
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a weight that opsmith stores has no values in memory to share\n  fix: pass weight.clone()")

    def __reduce_ex__(self, protocol: Any) -> Any:
        store = self.store
        if store.format is None or not self.is_whole():
            return self._like_self(self.decoded()).__reduce_ex__(protocol)
        trainable = self.is_trainable() if isinstance(self, nn.Parameter) else None
        state = (store.matrix, store.format, store.transposed, self.dtype, trainable)
        return unpickle_weight, (_PICKLE_VERSION, *state, *([] if store.input_order is None else [store.input_order]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_whole():
            return self._like_self(self.detach().clone())
        twin = self.whole(self.store.converted(self.dtype, self.device))
        return twin.as_parameter(trainable=self.is_trainable()) if isinstance(self, nn.Parameter) else twin

    def _like_self(self, values: Tensor) -> Tensor:
        return nn.Parameter(values, self.is_trainable()) if isinstance(self, nn.Parameter) else values

    def is_trainable(self) -> bool:
        return self.was_trainable if self.store.is_quantized else self.requires_grad

    def as_parameter(self, *, trainable: bool) -> nn.Parameter:
        """A quantized one is frozen."""
        with torch.inference_mode(False):
            parameter = nn.Parameter(self, requires_grad=trainable and not self.store.is_quantized)
        vars(parameter)["was_trainable"] = trainable
        return parameter

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.decoded()!r}, stored as {self.store.format or self.dtype}"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 and not self.is_meta else repr(self)


def _can_look_up(weight: StoredWeight, ids: Tensor) -> bool:
    usable = type(ids) is Tensor and ids.dtype in (torch.int64, torch.int32) and ids.device == weight.device
    return usable and weight.dim() == 2 and weight.is_whole() and not weight.store.transposed and not weight.is_meta


def _on_decoded_values(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs the operator, and stores what it has written."""
    written = operators.written(StoredWeight, operator, args, kwargs)
    opened: dict[Store, tuple[slice, Tensor]] = {}
    for store in dict.fromkeys(each.store for each in written):
        rows = store.rows_under(*(each for each in written if each.store is store))
        opened[store] = (rows, store.decode(rows))
    targets = {id(each): each._within(opened[each.store][1], opened[each.store][0]) for each in written}

    def plain(weight: StoredWeight) -> Tensor:
        return targets[id(weight)] if id(weight) in targets else weight.decoded()

    result = operator(*tree_map_only(StoredWeight, plain, args), **tree_map_only(StoredWeight, plain, kwargs))
    if any(targets[id(each)].shape != each.shape for each in written):
        raise RuntimeError(f"{operator.overloadpacket.__name__} cannot resize a weight that opsmith stores")
    for store, (rows, values) in opened.items():
        store.assign(rows, values)
    originals = {id(targets[id(each)]): each for each in written}
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)


def unpickle_weight(version: int, *state: Any) -> Tensor:
    if version != _PICKLE_VERSION:
        raise ValueError(
            f"the file's stored weights have format version {version}, and this opsmith reads up to {_PICKLE_VERSION}\n"
            "  fix: upgrade opsmith"
        )
    matrix, format, transposed, dtype, trainable, *input_order = state
    weight = StoredWeight.whole(Store(matrix, format, transposed, dtype))
    weight.store.input_order = input_order[0] if input_order else None
    return weight if trainable is None else weight.as_parameter(trainable=trainable)
