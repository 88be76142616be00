"""The peer on the GPU: a decode step in plain torch ops, over a static cache, replayed as one CUDA graph."""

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
    rotation: Sequence[Tensor]  # a Llama's cosines and sines


def _attend(query: Tensor, key: Tensor, value: Tensor, cache: Sequence[Tensor], place: _Place) -> Tensor:
    """The query heads that share a key head are the rows of one attention, so the cache is read once."""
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


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps=1e-6)  # LlamaConfig's default


def _rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    heads = x.view(len(x), -1, cosines.shape[-1])
    first, second = heads.chunk(2, -1)
    return heads * cosines + torch.cat([-second, first], -1) * sines


def _llama_block(x: Tensor, weights: list[Tensor], cache: Sequence[Tensor], place: _Place) -> Tensor:
    attention_norm, qkv, output, mlp_norm, gate_and_up, down = weights
    width = output.shape[1]
    key_width = (len(qkv) - width) // 2
    query, key, value = functional.linear(_rms_norm(x, attention_norm), qkv).split([width, key_width, key_width], -1)
    attended = _attend(_rotate(query, *place.rotation), _rotate(key, *place.rotation), value, cache, place)
    x = x + functional.linear(attended, output)
    gate, up = functional.linear(_rms_norm(x, mlp_norm), gate_and_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _gpt2_weights(block: Any) -> list[Tensor]:
    return [each.clone().t().contiguous() for each in block.parameters()]


def _llama_weights(block: Any) -> list[Tensor]:
    attention, mlp = block.self_attn, block.mlp
    return [
        block.input_layernorm.weight.detach(),
        torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
        attention.o_proj.weight.detach(),
        block.post_attention_layernorm.weight.detach(),
        torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        mlp.down_proj.weight.detach(),
    ]


class TorchStep:
    """`cache` is [layers, 2, sequences, key heads, positions, head_size]. `replay` leaves its result in `logits`."""

    def __init__(self, model: Any, x: Tensor, cache: Tensor, *, compiled: bool) -> None:
        stack, past = model.base_model, cache.shape[4]
        capacity = (past // _CACHE_GRAIN + 1) * _CACHE_GRAIN
        self._cache = [[functional.pad(half, (0, 0, 0, capacity - past)) for half in layer] for layer in cache]
        # With the strides of a block's output, so that one compiled block serves all.
        self._x = x[:, 0].clone(memory_format=torch.contiguous_format)
        self._position = torch.tensor([past], device=x.device)
        if model.config.model_type == "gpt2":
            block, norm, self._weights = _gpt2_block, stack.ln_f, list(map(_gpt2_weights, stack.h))
            self._rotations = ()
        else:
            block, norm, self._weights = _llama_block, stack.norm, list(map(_llama_weights, stack.layers))
            self._rotations = stack.rotary_emb(x, torch.arange(capacity, device=x.device)[None])
        if compiled:
            block = torch.compile(block, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})

        def step() -> Tensor:
            visible = (torch.arange(capacity, device=x.device) <= self._position).view(1, 1, 1, -1)
            place = _Place(self._position, visible, [each.index_select(1, self._position) for each in self._rotations])
            hidden = self._x
            for weights, layer in zip(self._weights, self._cache, strict=True):
                hidden = block(hidden, weights, layer, place)
            return functional.linear(norm(hidden), model.lm_head.weight)

        step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.logits = step()
        self.replay = graph.replay
