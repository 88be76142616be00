"""The peer on the GPU: a decode step in plain torch ops, over a static cache, replayed as one CUDA graph."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CAPACITY = 256


def _block(x: Tensor, weights: list[Tensor], keys: Tensor, values: Tensor, position: Tensor, visible: Tensor) -> Tensor:
    sequences, heads, _, head_size = keys.shape
    qkv = functional.linear(functional.layer_norm(x, x.shape[-1:], *weights[0:2]), *weights[2:4])
    query, key, value = qkv.view(sequences, 3, heads, 1, head_size).unbind(1)
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)
    attended = functional.scaled_dot_product_attention(query, keys, values, visible)
    x = x + functional.linear(attended.reshape(x.shape), *weights[4:6])
    inner = functional.linear(functional.layer_norm(x, x.shape[-1:], *weights[6:8]), *weights[8:10])
    return x + functional.linear(functional.gelu(inner, approximate="tanh"), *weights[10:12])


class TorchStep:
    """`cache` is [layers, 2, sequences, heads, positions, head_size]. Each `replay` leaves its result in `logits`."""

    def __init__(self, model: Any, x: Tensor, cache: Tensor, *, compiled: bool) -> None:
        self._weights = [
            [each.t().contiguous() if each.dim() == 2 else each.detach() for each in block.parameters()]
            for block in model.transformer.h
        ]
        past = cache.shape[4]
        self._cache = [[functional.pad(half, (0, 0, 0, _CAPACITY - past)) for half in layer] for layer in cache]
        self._position = torch.tensor([past], device=x.device)
        block = _block
        if compiled:
            block = torch.compile(_block, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})

        def step() -> Tensor:
            visible = (torch.arange(_CAPACITY, device=x.device) <= self._position).view(1, 1, 1, -1)
            hidden = x[:, 0]
            for weights, (keys, values) in zip(self._weights, self._cache, strict=True):
                hidden = block(hidden, weights, keys, values, self._position, visible)
            return functional.linear(model.transformer.ln_f(hidden), model.lm_head.weight)

        step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.logits = step()
        self.replay = graph.replay
