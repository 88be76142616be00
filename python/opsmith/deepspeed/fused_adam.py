"""DeepSpeed's `fused_adam` module."""

from collections.abc import Sequence

from torch import Tensor

from opsmith.deepspeed.stepping import Step


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """`mode` 0 adds the decay to the gradient, and 1 is AdamW. DeepSpeed ignores `noop_flag` too."""
    grads, params, first, second = tensor_lists
    rule = "adamw" if mode else "adam"
    Step(rule, lr, weight_decay, step, beta1, beta2, eps, bool(bias_correction)).run(params, grads, first, second)
