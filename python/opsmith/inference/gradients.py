"""Lets a call run on the kernels although autograd is on, as it is whenever `no_grad` was left out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith.inference import versions

# Computes the outputs from the input again, with torch's own operations.
Recompute = Callable[[Tensor], Sequence[Tensor | None]]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Sequence[Tensor], recompute: Recompute, x: Tensor, *parameters: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.recompute = recompute
        ctx.autocast_dtype = versions.autocast_dtype(x.device.type)
        ctx.save_for_backward(x, *parameters)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Any:
        x, *parameters = ctx.saved_tensors
        differentiable = torch.is_grad_enabled()
        if differentiable and x.grad_fn is not None:
            raise RuntimeError("opsmith cannot differentiate twice in evaluation mode: call model.train() first")
        x = x if differentiable and x.requires_grad else x.detach().requires_grad_()
        autocast = torch.autocast(x.device.type, ctx.autocast_dtype, enabled=ctx.autocast_dtype is not None)
        with torch.enable_grad(), autocast:
            outputs = ctx.recompute(x)
        used = [
            (output, gradient)
            for output, gradient in zip(outputs, output_gradients, strict=True)
            if gradient is not None
        ]
        gradients = torch.autograd.grad(
            [output for output, _ in used],
            [x, *parameters],
            [gradient for _, gradient in used],
            allow_unused=True,
            create_graph=differentiable,
        )
        return None, None, *gradients


def are_hooked(parameters: Sequence[Tensor]) -> bool:
    """A hook on a parameter's gradient would run twice, once inside the recomputation."""
    return any(parameter._backward_hooks for parameter in parameters)


def attach(
    outputs: Sequence[Tensor], x: Tensor, parameters: Sequence[Tensor], recompute: Recompute
) -> Sequence[Tensor]:
    """The outputs, with a backward pass that recomputes them. It costs nothing unless that pass is run."""
    if not torch.is_grad_enabled():
        return outputs
    learning = [parameter for parameter in parameters if parameter.requires_grad]
    if not (learning or x.requires_grad) or x.is_inference():
        return outputs
    attached: Sequence[Tensor] = _Recomputed.apply(outputs, recompute, x, *learning)
    return attached
