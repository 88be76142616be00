"""A transformers Cache that manages its own memory (static, quantized, offloaded), and is fed layer by layer."""

from typing import Any

import torch
from torch import Tensor

from opsmith.inference import versions
from opsmith.inference.description import UnsupportedError
from opsmith.inference.patching.provenance import provenance_of

# A sink cache turns its keys again. Before caches had sliding layers, the others lost count of what they dropped.
_REARRANGING = {"SinkCache"} if versions.CACHES_SLIDE else {"SinkCache", "SlidingWindowCache", "HybridCache"}


def _keeps_order(cache: Any) -> bool:
    """Whether `update` is known to return the keys of the latest positions, in order and as they were given."""
    updaters = [cache, *getattr(cache, "layers", ())]
    return (
        not any("update" in getattr(each, "__dict__", ()) for each in updaters)
        and provenance_of((kind, "update") for kind in dict.fromkeys(map(type, updaters))).patched is None
        and _REARRANGING.isdisjoint(kind.__name__ for kind in type(cache).__mro__)
        and (versions.CACHES_SLIDE or not any(getattr(cache, "is_sliding", None) or ()))
    )


class ForeignCache:
    """`length` positions come before the new ones. If it `slides`, some layers hold only the latest of them."""

    def __init__(self, cache: Any, places: Tensor | None, *, wants_places: bool) -> None:
        if not _keeps_order(cache):
            raise UnsupportedError(f"its cache is a {type(cache).__name__}, which may move or change its keys")
        self._cache = cache
        self._wants_places = wants_places
        self._arguments: list[dict[str, Tensor]] = []
        self.length = int(cache.get_seq_length() if places is None else places[0])
        self.slides = versions.CACHES_SLIDE and any(getattr(cache, "is_sliding", ()))
        if self.slides:
            limit = max(0 if layer.is_sliding else getattr(layer, "max_cache_len", 0) for layer in cache.layers)
        else:
            limit = cache.get_max_length() if hasattr(cache, "get_max_length") else cache.get_max_cache_shape()
        self.limit: int | None = limit if limit is not None and limit > 0 else None

    def remember(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        total = self.length + keys.shape[2]
        if self._wants_places and not self._arguments:
            self._arguments.append({"cache_position": torch.arange(self.length, total, device=keys.device)})
        keys, values = self._cache.update(keys, values, layer, *self._arguments)
        return keys[:, :, :total], values[:, :, :total]
