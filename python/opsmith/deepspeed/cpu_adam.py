"""DeepSpeed's `cpu_adam` module. Its functions return 0."""

from typing import Any

from torch import Tensor

from opsmith.deepspeed.stepping import Step, pieces, shaped_like
from opsmith.deepspeed.zenflow import ZenFlow


class CpuAdam(ZenFlow):
    """An object, as it must remember each optimizer's kind of decay.

    Every update starts with the same 12 arguments: id, step, lr, beta1, beta2, eps, weight_decay, bias_correction,
    the parameter, its gradient and its two moments.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rules: dict[int, str] = {}

    def create_adam(
        self,
        optimizer_id: int,
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adamw_mode: bool = True,
        should_log: bool = False,
    ) -> int:
        self._rules[optimizer_id] = "adamw" if adamw_mode else "adam"
        return 0

    def destroy_adam(self, optimizer_id: int) -> int:
        self._rules.pop(optimizer_id, None)
        return 0

    def _rule_of(self, optimizer_id: int) -> str:
        if optimizer_id not in self._rules:
            raise ValueError(f"no Adam optimizer has the id {optimizer_id}\n  fix: call create_adam with it first")
        return self._rules[optimizer_id]

    def _parse(self, arguments: tuple[Any, ...], extra: int) -> tuple[Step, list[list[Tensor]]]:
        if len(arguments) != 12 + extra:
            raise TypeError(f"this function of cpu_adam takes {12 + extra} arguments, but got {len(arguments)}")
        optimizer_id, number, lr, beta1, beta2, eps, weight_decay, bias_correction = arguments[:8]
        step = Step(self._rule_of(optimizer_id), lr, weight_decay, number, beta1, beta2, eps, bias_correction)
        return step, [[tensor] for tensor in arguments[8:12]]

    def adam_update(self, *arguments: Any) -> int:
        step, lists = self._parse(arguments, 0)
        step.run(*lists)
        return 0

    def adam_update_copy(self, *arguments: Any) -> int:
        """Then comes a tensor on any device, which gets the new values."""
        step, lists = self._parse(arguments, 1)
        param = lists[0][0]
        copy = shaped_like(param, arguments[12])
        step.run(*lists)
        copy.copy_(param.detach())
        return 0

    def adam_update_scaled(self, *arguments: Any) -> int:
        """Then comes a factor for the gradient."""
        step, lists = self._parse(arguments, 1)
        step.run(*lists, grad_scale=arguments[12])
        return 0

    def adam_update_scaled_copy(self, *arguments: Any) -> int:
        """Then come a factor for the gradient, and a 16-bit tensor that gets the new values in the same pass."""
        step, (params, *others) = self._parse(arguments, 2)
        step.run([shaped_like(params[0], arguments[13])], *others, masters=params, grad_scale=arguments[12])
        return 0

    def adam_copy_supported(self) -> bool:
        return True

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        """How many elements the op steps at a time."""
        return 64

    def adam_rollback(self, *arguments: Any) -> int:
        """Undoes `adam_update` with the same arguments, to within rounding."""
        step, lists = self._parse(arguments, 0)
        step.run(*lists, dry_run=True)
        for piece in pieces(*arguments[8:]):
            _undo(step, *piece)
        return 0


def _undo(step: Step, param: Tensor, grad: Tensor, first: Tensor, second: Tensor) -> None:
    p, g, m, v = (tensor.float() for tensor in (param, grad, first, second))
    if step.bias_correction:
        m_hat, v_hat = m / (1 - step.beta1 ** int(step.number)), v / (1 - step.beta2 ** int(step.number))
    else:
        m_hat, v_hat = m, v
    p = p + step.lr * m_hat / (v_hat.sqrt() + step.eps)
    if step.rule == "adamw":
        p /= 1 - step.lr * step.weight_decay
    else:
        g = g + step.weight_decay * p
    param.copy_(p)
    # With a beta of 0 the old moment is gone, and the next step does not need it.
    if step.beta1:
        first.copy_((m - (1 - step.beta1) * g) / step.beta1)
    if step.beta2:
        second.copy_(((v - (1 - step.beta2) * g * g) / step.beta2).clamp_(min=0))
