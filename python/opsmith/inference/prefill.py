"""The blocks one layer at a time, with torch's attention and, for many tokens, its matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith.inference import versions
from opsmith.inference.activations import ACTIVATIONS
from opsmith.inference.attention import Attending
from opsmith.inference.description import Rotation
from opsmith.inference.matrix import Matrix
from opsmith.inference.stack import Block, Stack

# Up to here, torch's float32 product on the CPU is faster with the weights on the left.
_MOST_TRANSPOSED_TOKENS = 512
# Up to here, a GPU's tensor cores on float16 weights beat widening them for a float32 GEMM.
_MOST_TOKENS_WITHOUT_WIDENING = 256


def _project(stack: Stack, x: Tensor, matrix: Matrix) -> Tensor:
    """The result may have any dense layout."""
    tokens = x.shape[0] * x.shape[1]
    would_widen = x.is_cuda and x.dtype == torch.float32 and matrix.storage == torch.float16
    if tokens <= (_MOST_TOKENS_WITHOUT_WIDENING if would_widen else stack.most_tokens):
        out = x.new_empty((*x.shape[:2], matrix.rows))
        stack.op.multiply(x.float().contiguous(), matrix.handle, out)
        return out
    weight, bias = matrix.full(), matrix.bias
    if tokens <= _MOST_TRANSPOSED_TOKENS and x.is_cpu and x.dtype == torch.float32:
        columns = x.flatten(0, 1).t()
        product = torch.mm(weight, columns) if bias is None else torch.addmm(bias[:, None], weight, columns)
        return product.t().view(*x.shape[:2], -1)
    return functional.linear(x, weight, bias)


def _rope(rotation: Rotation, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Applies RoPE to heads, [sequences, queries, heads, head_size]."""
    angles = rotation.positions[:, :, None, None].float() * rotation.frequencies
    cosines, sines = ((each * rotation.amplitude).to(dtype) for each in (angles.cos(), angles.sin()))
    cosines, sines = torch.cat([cosines, cosines], dim=-1), torch.cat([-sines, sines], dim=-1)
    return lambda heads: (heads * cosines).addcmul_(heads.roll(len(rotation.frequencies), dims=-1), sines)


def _norm_heads(stack: Stack, norm: Any, heads: Tensor) -> Tensor:
    out = torch.empty_like(heads)
    stack.op.add_norm(norm, heads.float(), None, out)
    return out


def _heads(stack: Stack, block: Block, x: Tensor, turn: Callable[[Tensor], Tensor] | None) -> list[Tensor]:
    """Queries, keys and values, each [sequences, heads, queries, head_size]."""
    found = [_project(stack, x, matrix).contiguous().view(*x.shape[:2], -1, stack.heads.size) for matrix in block.qkv]
    if len(found) == 1:
        found = list(found[0].split([stack.heads.queries, stack.heads.keys, stack.heads.keys], dim=2))
    for index, norm in enumerate(block.head_norms):
        found[index] = _norm_heads(stack, norm, found[index].contiguous())
    if turn is not None:
        found[:2] = map(turn, found[:2])
    return [heads.transpose(1, 2) for heads in found]


def _mlp(stack: Stack, block: Block, x: Tensor) -> Tensor:
    inner = ACTIVATIONS[block.activation](_project(stack, x, block.up[0]))
    if len(block.up) == 2:
        inner *= _project(stack, x, block.up[1])
    return _project(stack, inner, block.down).contiguous()


def run_layers(
    stack: Stack, x: Tensor, attending: Attending, out: Tensor, inputs: list[Tensor] | None, rotation: Rotation | None
) -> None:
    """Does what Stack.step does. The residual stream is float32 here too."""
    residual = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    normed = torch.empty_like(residual, dtype=versions.autocast_dtype(stack.device.type) or stack.dtype)
    turn = None if rotation is None else _rope(rotation, normed.dtype)
    delta = None
    for layer, block in enumerate(stack.blocks):
        stack.op.add_norm(block.attention_norm, residual, delta, normed)
        if inputs is not None:
            inputs.append(residual.to(x.dtype, copy=True))
        queries, keys, values = _heads(stack, block, normed, turn)
        heads = attending.attend(layer, queries, keys, values, block.scale, block.window)
        delta = _project(stack, heads.transpose(1, 2).flatten(2), block.output).contiguous()
        stack.op.add_norm(block.mlp_norm, residual, delta, normed)
        delta = _mlp(stack, block, normed)
    stack.op.add_norm(stack.final_norm, residual, delta, out)
