"""DeepSpeed's `cpu_adagrad` module. Each update brings all its settings, so an id stands for nothing."""

from typing import Any

from torch import Tensor

from opsmith.deepspeed.stepping import Step, pieces, shaped_like


def create_adagrad(optimizer_id: int, *settings: float) -> int:
    return 0


def destroy_adagrad(optimizer_id: int) -> int:
    return 0


def adagrad_update(
    optimizer_id: int, step: int, lr: float, eps: float, weight_decay: float, param: Tensor, grad: Tensor, sums: Tensor
) -> int:
    # DeepSpeed's decay enters the sums but not the numerator. The op's enters both, so with decay it only checks.
    Step("adagrad", lr, weight_decay, eps=eps).run([param], [grad], [], [sums], dry_run=bool(weight_decay))
    if weight_decay:
        for p, g, old_sums in pieces(param, grad, sums):
            new_sums = (g.float() + weight_decay * p.float()).square_().add_(old_sums)
            old_sums.copy_(new_sums)
            p.copy_(p.float().addcdiv(g.float(), new_sums.sqrt_().add_(eps), value=-float(lr)))
    return 0


def adagrad_update_copy(*arguments: Any) -> int:
    """`adagrad_update`, and a last tensor on any device that gets the new values."""
    *update, copy = arguments
    param = update[-3].detach()
    copy = shaped_like(param, copy)
    adagrad_update(*update)
    copy.copy_(param)
    return 0
