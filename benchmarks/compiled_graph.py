"""The peer for Llama's shapes: what vLLM's step is made of, with no scheduler or sampler to pay for.

Fused QKV and gate-up weights go to cuBLAS and attention to SDPA. Each block is under torch.compile, the
head takes the last position only, and all of it is one CUDA graph.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps=1e-6)  # LlamaConfig's default


def _rope(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cosines + torch.cat([-second, first], -1) * sines


def _block(flash: bool, x: Tensor, weights: list[Tensor], keys: Tensor, values: Tensor, *place: Tensor) -> Tensor:
    """`x` is [sequences, queries, width]. The cache is [sequences, positions, key heads, head size], up to x."""
    attention_norm, qkv, output, mlp_norm, gate_and_up, down = weights
    slots, *rope = place
    key_heads, head_size = keys.shape[2:]
    heads = functional.linear(_rms_norm(x, attention_norm), qkv).unflatten(-1, (-1, head_size))
    query, key, value = heads.split([heads.shape[2] - 2 * key_heads, key_heads, key_heads], 2)
    keys.index_copy_(1, slots, _rope(key, *rope))
    values.index_copy_(1, slots, value)
    operands = (each.transpose(1, 2) for each in (_rope(query, *rope), keys, values))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else contextlib.nullcontext():
        attended = functional.scaled_dot_product_attention(*operands, is_causal=x.shape[1] > 1, enable_gqa=True)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
    gate, up = functional.linear(_rms_norm(x, mlp_norm), gate_and_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _fused_weights(block: Any) -> list[Tensor]:
    attention, mlp = block.self_attn, block.mlp
    return [
        block.input_layernorm.weight.detach(),
        torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
        attention.o_proj.weight.detach(),
        block.post_attention_layernorm.weight.detach(),
        torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        mlp.down_proj.weight.detach(),
    ]


class CompiledGraphs:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._weights = [_fused_weights(block) for block in model.model.layers]
        self._compiled = torch.compile(_block, fullgraph=True, dynamic=False)
        torch._dynamo.config.recompile_limit = 64

    def _logits(self, block: Any, ids: Tensor, caches: Sequence[Sequence[Tensor]], place: Sequence[Tensor]) -> Tensor:
        stack = self._model.model
        x = stack.embed_tokens(ids)
        for weights, cache in zip(self._weights, caches, strict=True):
            x = block(x, weights, *cache, *place)
        return functional.linear(_rms_norm(x[:, -1], stack.norm.weight), self._model.lm_head.weight)

    def _place(self, first: int, end: int) -> list[Tensor]:
        slots = torch.arange(first, end, device=self._model.device)
        rope = self._model.model.rotary_emb(self._model.lm_head.weight, slots[None])
        return [slots, *(table[:, :, None].contiguous() for table in rope)]

    def capture(self, ids: Tensor, past: int, flash: bool) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """The graph of the step that follows the first `past` of `ids`, and where it leaves its logits."""
        config = self._model.config
        shape = (*ids.shape, config.num_key_value_heads, config.hidden_size // config.num_attention_heads)
        caches = [[self._model.lm_head.weight.new_empty(shape) for _ in "kv"] for _ in self._weights]
        if past > 0:
            # All sequences take the first one's past, which costs a prefill of one.
            self._logits(
                functools.partial(_block, True),
                ids[:1, :past],
                [[half[:1, :past] for half in c] for c in caches],
                self._place(0, past),
            )
            for half in (half for cache in caches for half in cache):
                half[1:] = half[:1]
        block = functools.partial(self._compiled, flash)
        step = ids[:, past:].contiguous(), caches, self._place(past, ids.shape[1])
        self._logits(block, *step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self._logits(block, *step)
        self._kept = step  # the graph reads it
        return graph, logits
