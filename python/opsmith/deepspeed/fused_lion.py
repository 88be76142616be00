"""DeepSpeed's `fused_lion` module."""

from collections.abc import Sequence

from torch import Tensor

from opsmith.deepspeed.stepping import Step


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    grads, params, moments = tensor_lists
    Step("lion", lr, weight_decay, beta1=beta1, beta2=beta2).run(params, grads, moments, [])
