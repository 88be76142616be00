"""Stands in for the layers of a transformers `DynamicCache`, in the versions that have layer objects."""

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer

from opsmith.inference.caches.kv_cache import KvCache

_SlidingLayer: Any = getattr(cache_utils, "DynamicSlidingWindowLayer", None)
LAYER_CLASSES: tuple[type, ...] = tuple(filter(None, (DynamicLayer, _SlidingLayer)))


class Link:
    """What the layers of one cache share, so that a step updates them all with one assignment."""

    def __init__(self, kv_cache: KvCache) -> None:
        self.kv_cache = kv_cache
        self._reordered: tuple[Tensor, Link] | None = None

    def reordered(self, sequences: Tensor) -> "Link":
        """A cache asks each layer in turn, with the same tensor. The first to be asked does the work."""
        if self._reordered is None or self._reordered[0] is not sequences:
            self._reordered = (sequences, Link(self.kv_cache.reordered(sequences)))
        return self._reordered[1]


def _stock_layer(keys: Tensor, values: Tensor) -> Any:
    layer: Any = DynamicLayer()
    vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device, is_initialized=True)
    return layer


def _half(index: int, name: str) -> property:
    def read(layer: "LinkedLayer") -> Tensor:
        return layer.link.kv_cache.filled()[layer.index, index]

    def write(layer: Any, tensor: Tensor | None) -> None:
        stock = _stock_layer(layer.keys, layer.values)
        layer.__class__, layer.__dict__ = DynamicLayer, vars(stock)
        setattr(layer, name, tensor)

    return property(read, write)


class LinkedLayer(DynamicLayer):
    """A view of one layer of a KvCache.

    It turns into a stock layer when its keys or values are assigned, which is how the inherited methods crop, select
    and append. So they keep the meaning that they have in each version. Copies and pickles are stock layers too.
    """

    keys: Any = _half(0, "keys")
    values: Any = _half(1, "values")

    def __init__(self, link: Link, index: int) -> None:
        self.link = link
        self.index = index
        self.dtype, self.device = link.kv_cache.shape.dtype, link.kv_cache.shape.device
        self.is_initialized = True

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return DynamicLayer, (), vars(_stock_layer(self.keys.clone(), self.values.clone()))

    def get_seq_length(self, *_: object, **__: object) -> int:
        return self.link.kv_cache.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.link = self.link.reordered(beam_idx)


def link_of(layers: list[Any]) -> Link | None:
    """The link, if it still stands for all of these layers."""
    links = list(map(getattr, layers, repeat("link"), repeat(None)))
    return links[0] if links and links.count(links[0]) == len(links) else None


def are_plain(layers: list[Any]) -> bool:
    has_own_update = any(map(operator.contains, map(vars, layers), repeat("update")))
    return not has_own_update and set(map(type, layers)) <= {LinkedLayer, *LAYER_CLASSES}


def can_stand_in(layers: list[Any], windows: Sequence[int]) -> bool:
    """Ours keep every position. So a sliding layer must have dropped none yet, and would drop none that is seen."""
    return all(
        type(layer) is not _SlidingLayer
        or (
            0 < window <= layer.sliding_window
            and layer.get_seq_length() == (layer.keys.shape[-2] if layer.get_seq_length() else 0)
        )
        for layer, window in zip(layers, windows, strict=False)
    )
