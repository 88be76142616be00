"""Moves keys and values between our store and each form in which transformers passes them around."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from opsmith.inference.family import UnsupportedError
from opsmith.inference.key_values import CacheShape, KeyValues

_DynamicCache: Any = getattr(transformers, "DynamicCache", None)
_HAS_LAYERS = _DynamicCache is not None and hasattr(transformers.cache_utils, "DynamicLayer")
if _HAS_LAYERS:
    from opsmith.inference.cache_layer import Link, LinkedLayer, are_plain, can_stand_in, link_of


class CacheForm:
    """One call's cache argument. `known` is our own store, if the cache is still as we left it."""

    known: KeyValues | None = None

    def pairs(self) -> Sequence[Sequence[Any]]:
        """Each layer's keys and values."""
        raise NotImplementedError

    def write(self, key_values: KeyValues) -> Any:
        """Returns what the caller gets back."""
        raise NotImplementedError

    def suits(self, windows: Sequence[int]) -> bool:
        """Whether our store can take the cache's place, in a model whose blocks have these windows."""
        return True

    def read(self, shape: CacheShape) -> KeyValues | None:
        """None for an empty cache."""
        if self.known is not None and self.known.shape == shape:
            return self.known
        pairs = self.pairs()
        tensors = [tensor for pair in pairs if pair is not None for tensor in pair[:2] if torch.is_tensor(tensor)]
        if not any(map(Tensor.numel, tensors)):
            return None
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise UnsupportedError("its cache needs gradients, as in training")
        if len(tensors) != 2 * shape.layers or len({tensor.shape for tensor in tensors}) != 1:
            raise UnsupportedError("the layers of its cache differ from one another")
        found = tuple(tensors[0].shape)
        if (*found[:2], *found[3:]) != (shape.sequences, shape.heads, shape.head_size):
            raise ValueError(
                f"the cache holds keys of shape {found}, but this call needs "
                f"({shape.sequences}, {shape.heads}, any length, {shape.head_size})"
            )
        with torch.no_grad():
            return KeyValues.copied_from(shape, pairs)


class _StoredTuple(tuple[tuple[Tensor, Tensor], ...]):
    key_values: KeyValues

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([(keys.clone(), values.clone()) for keys, values in self],)


class _TupleForm(CacheForm):
    def __init__(self, cache: Sequence[Sequence[Tensor]], *, returns_tuples: bool) -> None:
        self._cache = cache
        self._returns_tuples = returns_tuples
        self.known = getattr(cache, "key_values", None)

    def pairs(self) -> Sequence[Sequence[Any]]:
        return self._cache

    def write(self, key_values: KeyValues) -> Any:
        if not self._returns_tuples:
            return (_LayersForm if _HAS_LAYERS else _ListsForm)(_DynamicCache()).write(key_values)
        cache = _StoredTuple(key_values.pairs())
        cache.key_values = key_values
        return cache


class _ListsForm(CacheForm):
    """A DynamicCache that keeps a list of keys and a list of values."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        key_values, handed_out = getattr(cache, "_opsmith_store", (None, []))
        held = cache.key_cache + cache.value_cache
        if len(held) == len(handed_out) and all(map(operator.is_, held, handed_out)):
            self.known = key_values

    def pairs(self) -> Sequence[Sequence[Any]]:
        return list(zip(self._cache.key_cache, self._cache.value_cache, strict=True))

    def write(self, key_values: KeyValues) -> Any:
        cache = self._cache
        cache.key_cache, cache.value_cache = map(list, zip(*key_values.pairs(), strict=True))
        setattr(cache, "seen_tokens" if "seen_tokens" in vars(cache) else "_seen_tokens", key_values.length)
        cache._opsmith_store = (key_values, cache.key_cache + cache.value_cache)
        return cache


class _LayersForm(CacheForm):
    """A DynamicCache that keeps an object for each layer."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._link = link_of(cache.layers)
        if self._link is not None and len(cache.layers) == self._link.key_values.shape.layers:
            self.known = self._link.key_values

    def pairs(self) -> Sequence[Sequence[Any]]:
        return [(layer.keys, layer.values) for layer in self._cache.layers]

    def suits(self, windows: Sequence[int]) -> bool:
        return self.known is not None or can_stand_in(self._cache.layers, windows)

    def write(self, key_values: KeyValues) -> Any:
        if self._link is not None and self.known is not None and self.known.shape == key_values.shape:
            self._link.key_values = key_values
        else:
            link = Link(key_values)
            self._cache.layers[:] = [LinkedLayer(link, index) for index in range(key_values.shape.layers)]
        return self._cache


def form_of(cache: Any, *, returns_tuples: bool) -> CacheForm | None:
    """None for a cache that manages its own memory (static, quantized, offloaded), which must be fed layer by layer."""
    if cache is None or isinstance(cache, tuple | list):
        return _TupleForm(cache or (), returns_tuples=returns_tuples)
    if (
        type(cache) is not _DynamicCache
        or getattr(cache, "offloading", False)
        or getattr(cache, "cache_processor", None)
    ):
        return None
    if not _HAS_LAYERS:
        return _ListsForm(cache)
    return _LayersForm(cache) if are_plain(cache.layers) else None
