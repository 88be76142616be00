"""The peer for GPT-2's shapes: a decode step over a static cache, under torch.compile, replayed as one CUDA graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# The cache holds the next multiple of this many positions.
_CACHE_GRAIN = 64


class _Place(NamedTuple):
    position: Tensor
    visible: Tensor


def _attend(query: Tensor, key: Tensor, value: Tensor, cache: Sequence[Tensor], place: _Place) -> Tensor:
    keys, values = cache
    sequences, key_heads, _, head_size = keys.shape
    keys.index_copy_(2, place.position, key.view(sequences, key_heads, 1, head_size))
    values.index_copy_(2, place.position, value.view(sequences, key_heads, 1, head_size))
    query = query.view(sequences, key_heads, -1, head_size)
    return functional.scaled_dot_product_attention(query, keys, values, place.visible).reshape(sequences, -1)


def _gpt2_block(x: Tensor, weights: list[Tensor], cache: Sequence[Tensor], place: _Place) -> Tensor:
    qkv = functional.linear(functional.layer_norm(x, x.shape[-1:], *weights[0:2]), *weights[2:4])
    x = x + functional.linear(_attend(*qkv.chunk(3, -1), cache, place), *weights[4:6])
    inner = functional.linear(functional.layer_norm(x, x.shape[-1:], *weights[6:8]), *weights[8:10])
    return x + functional.linear(functional.gelu(inner, approximate="tanh"), *weights[10:12])


def _gpt2_weights(block: Any) -> list[Tensor]:
    return [each.clone().t().contiguous() for each in block.parameters()]


class TorchStep:
    """`cache` is [layers, 2, sequences, key heads, positions, head_size]. `replay` leaves its result in `logits`."""

    def __init__(self, model: Any, x: Tensor, cache: Tensor) -> None:
        stack, past = model.base_model, cache.shape[4]
        capacity = (past // _CACHE_GRAIN + 1) * _CACHE_GRAIN
        self._cache = [[functional.pad(half, (0, 0, 0, capacity - past)) for half in layer] for layer in cache]
        # With the strides of a block's output, so that one compiled block serves all.
        self._x = x[:, 0].clone(memory_format=torch.contiguous_format)
        self._position = torch.tensor([past], device=x.device)
        self._weights = list(map(_gpt2_weights, stack.h))
        block = torch.compile(_gpt2_block, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})

        def step() -> Tensor:
            visible = (torch.arange(capacity, device=x.device) <= self._position).view(1, 1, 1, -1)
            place = _Place(self._position, visible)
            hidden = self._x
            for weights, layer in zip(self._weights, self._cache, strict=True):
                hidden = block(hidden, weights, layer, place)
            return functional.linear(stack.ln_f(hidden), model.lm_head.weight)

        step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.logits = step()
        self.replay = graph.replay
