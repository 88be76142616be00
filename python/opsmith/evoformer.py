"""`opsmith.evoformer_attention`: the op `evoformer_attn` with autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from opsmith.autocast import autocast_dtype
from opsmith.loader import load

Biases = Sequence[Tensor | None]

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def _op() -> Any:
    return load("evoformer_attn")


def statistics_shape(q: Tensor) -> tuple[int, ...]:
    """Of the float32 tensor in which the forward pass leaves each query's softmax for the backward pass."""
    return (*q.shape[:2], *q.shape[3:4], *q.shape[2:3], 2)


def run_forward(q: Tensor, k: Tensor, v: Tensor, biases: Biases, out: Tensor, statistics: Tensor | None) -> None:
    workspace = q.new_empty(_op().forward_workspace(q, k, v, biases), dtype=torch.uint8)
    _op().forward(q, k, v, biases, out, statistics, workspace)


def run_backward(
    d_out: Tensor, qkv: Sequence[Tensor], biases: Biases, out: Tensor, statistics: Tensor, gradients: Biases
) -> None:
    """`gradients` are those of q, k and v, then of each bias or None."""
    workspace = out.new_empty(_op().backward_workspace(*qkv, biases, gradients[3:]), dtype=torch.uint8)
    _op().backward(d_out, *qkv, biases, out, statistics, *gradients[:3], gradients[3:], workspace)


def _empty_results(q: Tensor, k: Tensor, v: Tensor, biases: Biases, is_training: bool) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(statistics_shape(q) if is_training else 0, dtype=torch.float32)


def _forward(q: Tensor, k: Tensor, v: Tensor, biases: Biases, is_training: bool) -> tuple[Tensor, Tensor]:
    out, statistics = _empty_results(q, k, v, biases, is_training)
    run_forward(q, k, v, biases, out, statistics if is_training else None)
    return out, statistics


def _empty_gradients(
    d_out: Tensor, qkv: Sequence[Tensor], biases: Biases, out: Tensor, statistics: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    """Those of q, k and v, and of the biases that are wanted."""
    inputs = [*qkv, *(bias for bias, is_wanted in zip(biases, wanted, strict=True) if is_wanted and bias is not None)]
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _with_gaps(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    of_biases = list(gradients[3:])
    return [*gradients[:3], *[of_biases.pop(0) if is_wanted else None for is_wanted in wanted]]


def _backward(
    d_out: Tensor, qkv: Sequence[Tensor], biases: Biases, out: Tensor, statistics: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    gradients = _empty_gradients(d_out, qkv, biases, out, statistics, wanted)
    run_backward(d_out, qkv, biases, out, statistics, _with_gaps(gradients, wanted))
    return gradients


# A pass asks the op for its workspace's size, which a compiled graph cannot hold, so each is an operator of its own.
_library = torch.library.Library("opsmith", "FRAGMENT")
_library.define(
    "evoformer_forward(Tensor q, Tensor k, Tensor v, Tensor?[] biases, bool is_training) -> (Tensor, Tensor)"
)
_library.define(
    "evoformer_backward(Tensor d_out, Tensor[] qkv, Tensor?[] biases, Tensor out, Tensor statistics, bool[] wanted)"
    " -> Tensor[]"
)
_library.impl("evoformer_forward", _forward, "CompositeExplicitAutograd")
_library.impl("evoformer_forward", _empty_results, "Meta")
_library.impl("evoformer_backward", _backward, "CompositeExplicitAutograd")
_library.impl("evoformer_backward", _empty_gradients, "Meta")


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph=True. once_differentiable would take it for a constant if d_out is one."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], list[Tensor]], *sources: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("evoformer_attention has no second derivative")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pair: Tensor | None) -> Tensor:
        results: tuple[Tensor, Tensor] = torch.ops.opsmith.evoformer_forward.default(q, k, v, [mask, pair], True)
        out, statistics = results
        ctx.save_for_backward(q, k, v, mask, pair, out, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, pair, out, statistics = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[3:])

        def compute() -> Any:
            return torch.ops.opsmith.evoformer_backward.default(d_out, [q, k, v], [mask, pair], out, statistics, wanted)

        gradients = _Gradients.apply(compute, d_out, out) if torch.is_grad_enabled() else compute()
        return tuple(_with_gaps(gradients, wanted))


def _check(q: Tensor, k: Tensor, v: Tensor, biases: Biases) -> None:
    """What torch's dispatcher would trip over first. The op checks the rest."""
    if not isinstance(biases, (list, tuple)):
        raise TypeError(f"biases must be a list, such as [mask, pair_bias], but is a {type(biases).__name__}")
    if len(biases) > 2:
        raise ValueError(f"biases may hold two tensors, for the mask and the pair bias, but has {len(biases)}")
    for name, tensor in zip(("q", "k", "v", "biases[0]", "biases[1]"), (q, k, v, *biases), strict=False):
        if tensor is None and name.startswith("biases"):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}; move them to one device")


def evoformer_attention(q: Tensor, k: Tensor, v: Tensor, biases: Biases = ()) -> Tensor:
    """softmax(q kᵀ / √D + mask + pair bias) v, for each row and head.

    `q`, `k`, `v` and the result are [B, N, L, H, D]. `biases` holds up to two tensors, either of which may be None: the
    mask, [B, N, 1, 1, L], and the pair bias, [B, 1, H, L, L]. All have one type, float32, float16 or bfloat16, or take
    autocast's. Raises ValueError, naming the argument, for a wrong shape, type or device.
    """
    _check(q, k, v, biases)
    inputs = [q, k, v, *biases, None, None][:5]
    dtype = autocast_dtype("cuda" if q.is_cuda else "cpu")
    if dtype is not None:
        inputs = [x.to(dtype) if x is not None and x.dtype in _FLOAT_TYPES else x for x in inputs]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return cast(Tensor, _Attention.apply(*inputs))
    out: Tensor = torch.ops.opsmith.evoformer_forward.default(*inputs[:3], inputs[3:], False)[0]
    return out
