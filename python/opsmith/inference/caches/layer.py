"""Stands in for the layers of a transformers `DynamicCache`, in the versions that have layer objects."""

import operator
from itertools import repeat
from typing import Any

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer

from opsmith.inference.caches.kv_cache import KvCache

_SlidingLayer: Any = getattr(cache_utils, "DynamicSlidingWindowLayer", DynamicLayer)
LAYER_CLASSES: tuple[type, ...] = tuple(dict.fromkeys((DynamicLayer, _SlidingLayer)))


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


class LinkedLayer(DynamicLayer):
    """A view of one layer of a KvCache.

    It turns into a stock layer when any attribute is assigned, which is how the inherited methods crop, select and
    append. So they keep the meaning that they have in each version. Copies and pickles are stock layers too.
    """

    link: Link
    index: int
    keys: Any = property(lambda self: self.link.kv_cache.layer(self.index)[0])
    values: Any = property(lambda self: self.link.kv_cache.layer(self.index)[1])
    _live: tuple[str, ...] = ("keys", "values")

    def __init__(self, link: Link, index: int, replaced: Any) -> None:
        shape = link.kv_cache.shape
        settings = {name: value for name, value in vars(replaced).items() if name not in self._live}
        vars(self).update(settings, link=link, index=index, dtype=shape.dtype, device=shape.device, is_initialized=True)

    def _as_stock(self) -> tuple[type, dict[str, Any]]:
        settings = {name: value for name, value in vars(self).items() if name not in ("link", "index")}
        return type(self).__bases__[-1], settings | {name: getattr(self, name) for name in self._live}

    def __setattr__(self, name: str, value: object) -> None:
        kind, state = self._as_stock()
        object.__setattr__(self, "__dict__", state | {name: value})
        object.__setattr__(self, "__class__", kind)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kind, state = self._as_stock()
        arguments = () if kind is DynamicLayer else (state["sliding_window"],)
        return kind, arguments, state | {"keys": self.keys.clone(), "values": self.values.clone()}

    def get_seq_length(self, *_: object, **__: object) -> int:
        return self.link.kv_cache.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        vars(self)["link"] = self.link.reordered(beam_idx)


class LinkedSlidingLayer(LinkedLayer, _SlidingLayer):  # type: ignore[misc]
    _live = ("keys", "values", "cumulative_length")
    cumulative_length = property(LinkedLayer.get_seq_length)


def linked(kv_cache: KvCache, layers: list[Any]) -> list[Any]:
    """What takes the place of `layers`, which a cache that was made without a config does not have yet."""
    link, count = Link(kv_cache), len(kv_cache.shape.limits)
    replaced = [*layers[:count], *(DynamicLayer() for _ in range(count - len(layers)))]
    kinds = [LinkedLayer if limit is None else LinkedSlidingLayer for limit in kv_cache.shape.limits]
    return [kinds[index](link, index, layer) for index, layer in enumerate(replaced)]


def link_of(layers: list[Any]) -> Link | None:
    """The link, if it still stands for all of these layers."""
    links = list(map(getattr, layers, repeat("link"), repeat(None)))
    return links[0] if links and links.count(links[0]) == len(links) else None


def are_plain(layers: list[Any]) -> bool:
    """A sliding layer that records its past keeps more than it shows."""
    return (
        set(map(type, layers)) <= {LinkedLayer, LinkedSlidingLayer, *LAYER_CLASSES}
        and not any(map(operator.contains, map(vars, layers), repeat("update")))
        and not any(map(getattr, layers, repeat("record_past"), repeat(False)))
    )
