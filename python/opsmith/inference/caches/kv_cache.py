"""The keys and values of one generation, for all layers, in one tensor with room to grow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_GROWTH_STEP = 64


@dataclass(frozen=True)
class CacheShape:
    layers: int
    sequences: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


class KvCache:
    """The first `length` positions of `store`, which is [layers, 2, sequences, heads, capacity, head_size].

    It behaves as a value: only its first extension writes to the same store, and any other gets a copy. So a caller
    may continue one cache twice, and tensors that were handed out never change.
    """

    def __init__(self, shape: CacheShape, store: Tensor, length: int) -> None:
        self.shape = shape
        self.store = store
        self.length = length
        self._spare_room = [store.shape[4] - length]

    @staticmethod
    def allocate(shape: CacheShape, length: int, *, exact: bool = False) -> "KvCache":
        """The positions are left for the caller to fill."""
        capacity = length if exact else ((length + length // 8) // _GROWTH_STEP + 1) * _GROWTH_STEP
        size = (shape.layers, 2, shape.sequences, shape.heads, capacity, shape.head_size)
        # An inference tensor could not be continued outside inference mode.
        with torch.inference_mode(False):
            return KvCache(shape, torch.empty(size, dtype=shape.dtype, device=shape.device), length)

    @staticmethod
    def copied_from(shape: CacheShape, pairs: Sequence[Sequence[Tensor]]) -> "KvCache":
        copy = KvCache.allocate(shape, pairs[0][0].shape[2])
        for targets, sources in zip(copy.pairs(), pairs, strict=True):
            targets[0].copy_(sources[0])
            targets[1].copy_(sources[1])
        return copy

    def filled(self) -> Tensor:
        return self.store.narrow(4, 0, self.length)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, as views."""
        views = self.filled().flatten(0, 1).unbind()
        return list(zip(views[::2], views[1::2], strict=True))

    def _take_spare_room(self) -> int:
        # One pop, so that of two threads only one gets the room.
        try:
            return self._spare_room.pop()
        except IndexError:
            return 0

    def extended(self, count: int) -> "KvCache":
        """With `count` more positions, which the caller fills."""
        if count <= self._take_spare_room():
            return KvCache(self.shape, self.store, self.length + count)
        grown = KvCache.allocate(self.shape, self.length + count)
        grown.store.narrow(4, 0, self.length).copy_(self.filled())
        return grown

    def reordered(self, sequences: Tensor) -> "KvCache":
        with torch.inference_mode(False):
            store = self.store.index_select(2, sequences.to(self.store.device))
        return KvCache(replace(self.shape, sequences=store.shape[2]), store, self.length)
