"""A decoded copy of a stored weight, for `state_dict`, whose entries users both save and edit."""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from opsmith.quant.stored import operators
from opsmith.quant.stored.store import Store


class StandInTensor(Tensor):
    """What a stored weight and its decoded copy share. Both see torch's operators in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = False) -> nn.Parameter:  # type: ignore[misc]
        """accelerate moves a parameter by calling its class as it would `nn.Parameter`."""
        return nn.Parameter(data.plain() if isinstance(data, DecodedWeight) else data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass


class DecodedWeight(StandInTensor):
    """It has real memory, as savers need, and is saved and copied as a plain tensor.

    An edit of it, or of a view of it, is made to the stored weight too, as it would be to a stock parameter.
    """

    store: weakref.ref[Store]
    whole: Tensor

    @staticmethod
    def of(store: Store, device: torch.device) -> DecodedWeight:
        with torch.inference_mode(False):
            # Decoding where the copy is to lie takes no memory on a GPU.
            whole = (store if store.matrix.device == device else store.converted(store.dtype, device)).decode()
            return DecodedWeight._over(whole, whole, weakref.ref(store))

    @staticmethod
    def _over(view: Tensor, whole: Tensor, store: weakref.ref[Store]) -> DecodedWeight:
        made: DecodedWeight = Tensor._make_subclass(DecodedWeight, view)
        made.whole, made.store = whole, store
        return made

    def plain(self) -> Tensor:
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            return torch.empty(0, dtype=self.dtype, device=self.device).set_(
                self.untyped_storage(), self.storage_offset(), self.shape, self.stride()
            )

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (parts := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        edited = {id(each.whole): each for each in operators.written(cls, operator, args, kwargs)}.values()
        sources = [(each.whole, store) for each in edited if (store := each.store()) is not None]
        for whole, store in sources:
            whole.copy_(store.decode())
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def plain(entry: DecodedWeight) -> Tensor:
            values = entry.plain()
            originals[id(values)] = (values, entry)
            return values

        result = operator(*tree_map_only(cls, plain, args), **tree_map_only(cls, plain, kwargs))
        for whole, store in sources:
            store.assign(slice(0, None), whole)
        if operator.is_view and isinstance(base := args[0], cls):
            with torch.inference_mode(base.is_inference()):
                return tree_map_only(Tensor, lambda view: cls._over(view, base.whole, base.store), result)
        return tree_map_only(Tensor, lambda each: originals.get(id(each), (None, each))[1], result)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a write to this copy would not reach its weight\n  fix: pass tensor.clone()")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, format_spec: str) -> str:
        return format(self.plain(), format_spec)
