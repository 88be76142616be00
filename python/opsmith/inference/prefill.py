"""The blocks one layer at a time, with torch's attention and, for many tokens, its matrix products."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from opsmith.inference import masks, versions
from opsmith.inference.stack import Stack
from opsmith.inference.weights import Matrix

# Takes a layer's index and its new keys and values, [2, sequences, heads, queries, head_size]; returns all of them.
Remember = Callable[[int, Tensor], tuple[Tensor, Tensor]]

# Up to here, torch's float32 product on the CPU is faster with the weights on the left.
_MOST_TRANSPOSED_TOKENS = 512

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x.mul_(torch.sigmoid(1.702 * x)),
    "relu": torch.relu_,
    "silu": lambda x: functional.silu(x, inplace=True),
}


@dataclass(frozen=True)
class Attending:
    past: int
    mask: Tensor | None
    remember: Remember
    head_weights: Tensor | None  # [layers, heads]


def _project(stack: Stack, x: Tensor, matrix: Matrix) -> Tensor:
    """The result may have any dense layout."""
    tokens = x.shape[0] * x.shape[1]
    if tokens <= stack.most_tokens:
        out = x.new_empty((*x.shape[:2], matrix.weight.shape[0]))
        stack.op.linear(x.float().contiguous(), matrix.compact, matrix.bias, out)
        return out
    if tokens <= _MOST_TRANSPOSED_TOKENS and x.is_cpu and x.dtype == torch.float32 and matrix.bias is not None:
        return torch.addmm(matrix.bias[:, None], matrix.weight, x.flatten(0, 1).t()).t().view(*x.shape[:2], -1)
    return functional.linear(x, matrix.weight, matrix.bias)


def run_layers(stack: Stack, x: Tensor, attending: Attending, out: Tensor, inputs: Tensor | None) -> None:
    """Does what Stack.step does. The residual stream is float32 here too."""
    sequences, queries, _ = x.shape
    residual = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    normed = torch.empty_like(residual, dtype=versions.autocast_dtype(stack.device.type) or stack.dtype)
    bias, blind = masks.for_torch(attending.mask, attending.past, normed)
    causal = bias is None and queries > 1
    delta = None
    for layer, block in enumerate(stack.blocks):
        stack.op.add_norm(block.attention_norm, residual, delta, normed)
        if inputs is not None:
            inputs[layer] = residual
        qkv = _project(stack, normed, block.qkv).contiguous()
        qkv = qkv.view(sequences, queries, 3, stack.heads, -1).permute(2, 0, 3, 1, 4)
        keys, values = attending.remember(layer, qkv[1:])
        heads = functional.scaled_dot_product_attention(qkv[0], keys, values, bias, is_causal=causal, scale=block.scale)
        if blind is not None:
            heads.masked_fill_(blind, 0)
        if attending.head_weights is not None:
            heads *= attending.head_weights[layer, :, None, None]
        delta = _project(stack, heads.transpose(1, 2).flatten(2), block.output).contiguous()
        stack.op.add_norm(block.mlp_norm, residual, delta, normed)
        inner = _ACTIVATIONS[block.activation](_project(stack, normed, block.up))
        delta = _project(stack, inner, block.down).contiguous()
    stack.op.add_norm(stack.final_norm, residual, delta, out)
