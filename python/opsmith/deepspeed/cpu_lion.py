"""DeepSpeed's `cpu_lion` module. Each update brings all its settings, so an id stands for nothing."""

from typing import Any

from torch import Tensor

from opsmith.deepspeed.stepping import Step, shaped_like


def create_lion(optimizer_id: int, *settings: float) -> int:
    return 0


def destroy_lion(optimizer_id: int) -> int:
    return 0


def lion_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    param: Tensor,
    grad: Tensor,
    moment: Tensor,
) -> int:
    Step("lion", lr, weight_decay, beta1=beta1, beta2=beta2).run([param], [grad], [moment], [])
    return 0


def lion_update_copy(*arguments: Any) -> int:
    """`lion_update`, and a last tensor on any device that gets the new values."""
    *update, copy = arguments
    param = update[-3].detach()
    copy = shaped_like(param, copy)
    lion_update(*update)
    copy.copy_(param)
    return 0
