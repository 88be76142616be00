"""The keys and values of one generation, for all layers, in one tensor with room to grow.

A model with both full and sliding layers has a tensor for each kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opsmith.inference.description import UnsupportedError

_GROWTH_STEP = 64


@dataclass(frozen=True)
class CacheShape:
    stores: tuple[int, ...]  # which store has each layer
    limits: tuple[int | None, ...]  # how many past positions each layer keeps; None for all
    sequences: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    def layers_by_store(self) -> list[list[int]]:
        found = [[layer for layer, own in enumerate(self.stores) if own == store] for store in sorted({*self.stores})]
        if any(len({self.limits[layer] for layer in layers}) > 1 for layers in found):
            raise UnsupportedError("the layers of its cache differ from one another")
        return found


class Store:
    """The slots from `start` to `end` of `tensor`, which is [layers, 2, sequences, heads, capacity, head_size].

    It behaves as a value: only its first extension writes to the same tensor, and any other gets a copy. So a caller
    may continue one cache twice, and tensors that were handed out never change.
    """

    def __init__(self, tensor: Tensor, start: int, end: int, limit: int | None) -> None:
        self.tensor, self.start, self.end, self._limit = tensor, start, end, limit
        self._spare_room = [tensor.shape[4] - end]

    @staticmethod
    def allocate(like: Tensor, length: int, limit: int | None, *, exact: bool = False) -> "Store":
        """The slots are left for the caller to fill. A prompt far past the limit gets no room, so that it soon goes."""
        kept = length if limit is None else min(length, limit)
        capacity = length if exact else max(length, ((kept + kept // 8) // _GROWTH_STEP + 1) * _GROWTH_STEP)
        # An inference tensor could not be continued outside inference mode.
        with torch.inference_mode(False):
            tensor = torch.empty((*like.shape[:4], capacity, like.shape[5]), dtype=like.dtype, device=like.device)
        return Store(tensor, 0, length, limit)

    def _kept(self) -> int:
        return self.end - self.start if self._limit is None else min(self.end - self.start, self._limit)

    def latest(self, count: int | None = None) -> Tensor:
        """By default, all that the next call will see."""
        count = self._kept() if count is None else count
        return self.tensor.narrow(4, self.end - count, count)

    def for_step(self) -> Tensor:
        return self.tensor if self.start == 0 else self.tensor.narrow(4, self.start, self.end - self.start)

    def _take_spare_room(self) -> int:
        # One pop, so that of two threads only one gets the room.
        try:
            return self._spare_room.pop()
        except IndexError:
            return 0

    def extended(self, count: int) -> "Store":
        kept = self._kept()
        if count <= self._take_spare_room():
            return Store(self.tensor, self.end - kept, self.end + count, self._limit)
        grown = Store.allocate(self.tensor, kept + count, self._limit)
        grown.tensor.narrow(4, 0, kept).copy_(self.latest())
        return grown

    def reordered(self, sequences: Tensor) -> "Store":
        with torch.inference_mode(False):
            tensor = self.tensor.index_select(2, sequences.to(self.tensor.device))
        return Store(tensor, self.start, self.end, self._limit)


class KvCache:
    """`length` counts every position so far, also those that a sliding layer has dropped."""

    def __init__(self, shape: CacheShape, stores: list[Store], length: int) -> None:
        self.shape, self.stores, self.length = shape, stores, length

    @staticmethod
    def allocate(shape: CacheShape, length: int, held: Sequence[int] = (), *, exact: bool = False) -> "KvCache":
        """`held` says how many positions each layer has, if not all. They are left for the caller to fill."""
        stores = []
        for layers in shape.layers_by_store():
            size = (len(layers), 2, shape.sequences, shape.heads, 0, shape.head_size)
            like = torch.empty(size, dtype=shape.dtype, device=shape.device)
            stores.append(
                Store.allocate(like, held[layers[0]] if held else length, shape.limits[layers[0]], exact=exact)
            )
        return KvCache(shape, stores, length)

    @staticmethod
    def copied_from(shape: CacheShape, pairs: Sequence[Sequence[Tensor]], length: int) -> "KvCache":
        copy = KvCache.allocate(shape, length, [pair[0].shape[2] for pair in pairs])
        for store, layers in zip(copy.stores, shape.layers_by_store(), strict=True):
            sources = [tensor for layer in layers for tensor in pairs[layer][:2]]
            if len({tensor.shape for tensor in sources}) != 1:
                raise UnsupportedError("the layers of its cache differ from one another")
            for target, source in zip(store.latest(store.end).flatten(0, 1), sources, strict=True):
                target.copy_(source)
        return copy

    def layer(self, index: int) -> Tensor:
        """Its keys and values, as a view."""
        store = self.shape.stores[index]
        return self.stores[store].latest()[self.shape.stores[:index].count(store)]

    def pairs(self, count: int | None = None) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, or the last `count` of them, as views."""
        views = [iter(store.latest(count).flatten(0, 1).unbind()) for store in self.stores]
        return [(next(views[store]), next(views[store])) for store in self.shape.stores]

    def extended(self, count: int) -> "KvCache":
        """With `count` more positions, which the caller fills."""
        return KvCache(self.shape, [store.extended(count) for store in self.stores], self.length + count)

    def reordered(self, sequences: Tensor) -> "KvCache":
        stores = [store.reordered(sequences) for store in self.stores]
        return KvCache(replace(self.shape, sequences=len(sequences)), stores, self.length)
