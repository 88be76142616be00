"""torch's attention for one call's layers, with no mask where causality is enough and narrow ones for windows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opsmith.inference import masks, native

# Takes a layer's index and its new keys and values, [sequences, heads, queries, head_size].
# Returns those of the latest positions, at least as far back as the layer looks.
Remember = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]

# Beyond a window, so many queries at a time attend to the stretch of keys that they can see.
_QUERIES_AT_ONCE = 1024


class _Piece(NamedTuple):
    queries: slice
    keys: slice
    bias: Tensor | None  # None for plain causal attention
    blind: Tensor | None  # the queries that see no key


def _pieces(mask: Tensor | None, total: int, held: int, window: int, like: Tensor) -> list[_Piece]:
    """For the queries `like`, which are the last of `total` positions, and the keys of the last `held`."""
    queries = like.shape[2]
    past, everything = held - queries, slice(None)
    if mask is not None and mask.dim() == 4:
        return [_Piece(everything, everything, *masks.as_bias(mask[..., :held], like))]
    if mask is not None:
        mask = mask[:, total - held : total] != 0
        if native.may_synchronize(mask) and mask.all():
            mask = None
    if not 0 < window < held:
        return [_Piece(everything, everything, *masks.causal_bias(mask, past, queries, 0, like))]

    unpadded = functools.cache(lambda before, count: masks.causal_bias(None, before, count, window, like))
    starts = [0, *range(window if past == 0 and mask is None else _QUERIES_AT_ONCE, queries, _QUERIES_AT_ONCE)]
    pieces = []
    for start, end in zip(starts, [*starts[1:], queries], strict=True):
        keys = slice(max(past + start + 1 - window, 0), past + end)
        sizes = (past + start - keys.start, end - start)
        bias = unpadded(*sizes) if mask is None else masks.causal_bias(mask[:, keys], *sizes, window, like)
        pieces.append(_Piece(slice(start, end), keys, *bias))
    return pieces


def _attend(queries: Tensor, keys: Tensor, values: Tensor, piece: _Piece, scale: float) -> Tensor:
    queries, keys, values = queries[:, :, piece.queries], keys[:, :, piece.keys], values[:, :, piece.keys]
    shape, bias = queries.shape, piece.bias
    group = shape[1] // keys.shape[1]
    if group > 1 and shape[2] == 1 and (bias is None or bias.shape[1] == 1):
        # The heads that share keys pass for so many queries, which spares copying the cache.
        queries = queries.reshape(shape[0], -1, group, shape[3])
    elif group > 1:
        # Where torch's own grouping has no fused kernel, it makes every score at once.
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    causal = bias is None and shape[2] > 1
    heads = functional.scaled_dot_product_attention(queries, keys, values, bias, is_causal=causal, scale=scale)
    heads = heads.reshape(shape)
    return heads if piece.blind is None else heads.masked_fill_(piece.blind, 0)


class Attending:
    def __init__(self, past: int, mask: masks.Masks, remember: Remember) -> None:
        self._past, self._mask, self._remember = past, mask, remember
        self._plans: dict[tuple[int, int], list[_Piece]] = {}

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
        """Takes the new positions' heads, [sequences, heads, queries, head_size], and returns the like of `queries`."""
        keys, values = self._remember(layer, keys, values)
        held = keys.shape[2]
        if (window, held) not in self._plans:
            mask = self._mask[window] if isinstance(self._mask, dict) else self._mask
            self._plans[window, held] = _pieces(mask, self._past + queries.shape[2], held, window, queries)
        results = [_attend(queries, keys, values, piece, scale) for piece in self._plans[window, held]]
        return results[0] if len(results) == 1 else torch.cat(results, dim=2)
