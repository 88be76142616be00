"""Moves keys and values between our store and each form in which transformers passes them around."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from opsmith.inference import versions
from opsmith.inference.caches.kv_cache import CacheShape, KvCache
from opsmith.inference.description import UnsupportedError

if versions.CACHES_HAVE_LAYERS:
    from opsmith.inference.caches.layer import LAYER_CLASSES, are_plain, link_of, linked


def limits_of(layers: Sequence[Any], count: int) -> tuple[int | None, ...]:
    """How many past positions a call sees in each of the first `count` layers of a cache. None stands for all."""
    limits = [
        (getattr(layer, "sliding_window", None) or layer.max_cache_len) - 1
        if getattr(layer, "is_sliding", False)
        else None
        for layer in layers[:count]
    ]
    if 0 in limits:
        raise UnsupportedError("its cache has a window of one position, which transformers does not apply")
    return (*limits, *[None] * (count - len(limits)))


class CacheForm:
    """One call's cache argument. `known` is our own store, if the cache is still as we left it."""

    known: KvCache | None = None
    capacity: int | None = None  # the most positions that the cache takes

    def pairs(self) -> Sequence[Sequence[Any]]:
        """Each layer's keys and values."""
        raise NotImplementedError

    def write(self, kv_cache: KvCache) -> Any:
        """Returns what the caller gets back."""
        raise NotImplementedError

    def limits(self, layers: int) -> tuple[int | None, ...]:
        return (None,) * layers

    def length(self, held: int) -> int:
        """The positions so far, if the first layer holds so many."""
        return held

    def read(self, shape: CacheShape) -> KvCache | None:
        """None for an empty cache."""
        if self.known is not None and self.known.shape == shape:
            return self.known
        pairs = self.pairs()
        tensors = [tensor for pair in pairs if pair is not None for tensor in pair[:2] if torch.is_tensor(tensor)]
        if not any(map(Tensor.numel, tensors)):
            return None
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise UnsupportedError("its cache needs gradients, as in training")
        if len(tensors) != 2 * len(shape.stores):
            raise UnsupportedError("the layers of its cache differ from one another")
        found = tuple(tensors[0].shape)
        if (*found[:2], *found[3:]) != (shape.sequences, shape.heads, shape.head_size):
            raise ValueError(
                f"the cache holds keys of shape {found}, but this call needs "
                f"({shape.sequences}, {shape.heads}, any length, {shape.head_size})"
            )
        with torch.no_grad():
            return KvCache.copied_from(shape, pairs[: len(shape.stores)], self.length(found[2]))


class _StoredTuple(tuple[tuple[Tensor, Tensor], ...]):
    kv_cache: KvCache

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([(keys.clone(), values.clone()) for keys, values in self],)


class TupleForm(CacheForm):
    def __init__(self, cache: Sequence[Sequence[Tensor]], *, returns_tuples: bool) -> None:
        self._cache = cache
        self._returns_tuples = returns_tuples
        self.known = getattr(cache, "kv_cache", None)

    def pairs(self) -> Sequence[Sequence[Any]]:
        return self._cache

    def write(self, kv_cache: KvCache) -> Any:
        if not self._returns_tuples:
            return (_LayersForm if versions.CACHES_HAVE_LAYERS else _ListsForm)(transformers.DynamicCache()).write(
                kv_cache
            )
        cache = _StoredTuple(kv_cache.pairs())
        cache.kv_cache = kv_cache
        return cache


class _HandedOut(tuple[KvCache, list[Tensor]]):
    """Our store and the views of it that a cache holds. A copy or a pickle of the cache is a stock one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class _ListsForm(CacheForm):
    """A DynamicCache that keeps a list of keys and a list of values."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        kv_cache, handed_out = getattr(cache, "_opsmith_handed_out", None) or (None, [])
        held = cache.key_cache + cache.value_cache
        if len(held) == len(handed_out) and all(map(operator.is_, held, handed_out)):
            self.known = kv_cache

    def pairs(self) -> Sequence[Sequence[Any]]:
        return list(zip(self._cache.key_cache, self._cache.value_cache, strict=True))

    def write(self, kv_cache: KvCache) -> Any:
        cache = self._cache
        cache.key_cache, cache.value_cache = map(list, zip(*kv_cache.pairs(), strict=True))
        setattr(cache, "seen_tokens" if "seen_tokens" in vars(cache) else "_seen_tokens", kv_cache.length)
        cache._opsmith_handed_out = _HandedOut((kv_cache, cache.key_cache + cache.value_cache))
        return cache


class _LayersForm(CacheForm):
    """A DynamicCache that keeps an object for each layer."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._link = link_of(cache.layers)
        if self._link is not None and len(cache.layers) == len(self._link.kv_cache.shape.stores):
            self.known = self._link.kv_cache

    def pairs(self) -> Sequence[Sequence[Any]]:
        return [(layer.keys, layer.values) for layer in self._cache.layers]

    def limits(self, layers: int) -> tuple[int | None, ...]:
        if self.known is not None and len(self._cache.layers) == layers:
            return self.known.shape.limits
        return limits_of(self._cache.layers, layers)

    def length(self, held: int) -> int:
        return int(self._cache.layers[0].get_seq_length())

    def write(self, kv_cache: KvCache) -> Any:
        if self._link is not None and self.known is not None and self.known.shape == kv_cache.shape:
            self._link.kv_cache = kv_cache
        else:
            self._cache.layers[:] = linked(kv_cache, self._cache.layers)
        return self._cache


def updating_methods() -> list[tuple[type, str]]:
    """What our store does in the place of a DynamicCache."""
    layers = LAYER_CLASSES if versions.CACHES_HAVE_LAYERS else ()
    return [(kind, "update") for kind in (transformers.DynamicCache, *layers)]


def form_of(cache: Any, *, returns_tuples: bool) -> CacheForm | None:
    """None for a cache that manages its own memory (static, quantized, offloaded)."""
    if cache is None or isinstance(cache, tuple | list):
        return TupleForm(cache or (), returns_tuples=returns_tuples)
    if (
        type(cache) is not transformers.DynamicCache
        or "update" in vars(cache)
        or getattr(cache, "offloading", False)
        or getattr(cache, "cache_processor", None)
    ):
        return None
    if not versions.CACHES_HAVE_LAYERS:
        return _ListsForm(cache)
    return _LayersForm(cache) if are_plain(cache.layers) else None
