"""A transformers Cache that keeps its own tensors, such as a static one. A call copies its past, then updates it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith.inference import versions
from opsmith.inference.caches.forms import CacheForm, limits_of
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import UnsupportedError
from opsmith.inference.patching.provenance import provenance_of

# Their `update` appends, and their tensors hold the latest positions from slot 0 on, as they were given.
_PLAIN = {"Cache", "DynamicCache", "StaticCache", "DynamicLayer", "StaticLayer"}
if versions.CACHES_SLIDE:
    _PLAIN |= {"DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"}


def _is_plain(cache: Any) -> bool:
    updaters = [cache, *getattr(cache, "layers", ())]
    kinds = dict.fromkeys(map(type, updaters))
    return (
        not any("update" in getattr(each, "__dict__", ()) for each in updaters)
        and provenance_of((kind, "update") for kind in kinds).patched is None
        and all(next(each for each in kind.__mro__ if "update" in vars(each)).__name__ in _PLAIN for kind in kinds)
        and not getattr(cache, "offloading", False)
        and not getattr(cache, "cache_processor", None)
    )


class ForeignForm(CacheForm):
    def __init__(self, cache: Any, places: Tensor | None, *, wants_places: bool) -> None:
        if not _is_plain(cache):
            raise UnsupportedError(f"its cache is a {type(cache).__name__}, which may move or change its keys")
        self._cache, self._wants_places = cache, wants_places
        self._layers = getattr(cache, "layers", ())
        self._length = int(cache.get_seq_length() if places is None else places[0])
        if any(getattr(layer, "is_sliding", False) for layer in self._layers):
            capacity = max(0 if layer.is_sliding else getattr(layer, "max_cache_len", 0) for layer in self._layers)
        else:
            capacity = cache.get_max_length() if hasattr(cache, "get_max_length") else cache.get_max_cache_shape()
        self.capacity = capacity if capacity is not None and capacity > 0 else None

    def limits(self, layers: int) -> tuple[int | None, ...]:
        return limits_of(self._layers, layers)

    def length(self, held: int) -> int:
        return self._length

    def _held(self) -> Sequence[Sequence[Any]]:
        if versions.CACHES_HAVE_LAYERS:
            return [(layer.keys, layer.values) for layer in self._layers]
        return list(zip(self._cache.key_cache, self._cache.value_cache, strict=True))

    def pairs(self) -> Sequence[Sequence[Any]]:
        filled = [pair for pair in self._held() if torch.is_tensor(pair[0]) and pair[0].dim() == 4]
        return [[tensor[:, :, : self._length] for tensor in pair] for pair in filled]

    def write(self, kv_cache: KvCache) -> Any:
        places = torch.arange(self._length, kv_cache.length, device=kv_cache.shape.device)
        arguments = [{"cache_position": places}] if self._wants_places else []
        dtype = next((keys.dtype for keys, _ in self._held() if torch.is_tensor(keys)), kv_cache.shape.dtype)
        for layer, (keys, values) in enumerate(kv_cache.pairs(len(places))):
            self._cache.update(keys.to(dtype), values.to(dtype), layer, *arguments)
        return self._cache
