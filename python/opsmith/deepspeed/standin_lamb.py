"""The stand-in's `deepspeed.ops.lamb`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opsmith.deepspeed.fused_lamb import lamb
from opsmith.optim.base import Params


class FusedLamb(torch.optim.Optimizer):
    """DeepSpeed's arguments, defaults and state, so either's checkpoint loads in the other."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLamb has no AMSGrad variant\n  fix: leave amsgrad out")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        limits = {"max_grad_norm": max_grad_norm, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults | limits | {"weight_decay": weight_decay})
        self.eps_mode = 0 if eps_inside_sqrt else 1
        self.lamb_coeffs: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"eps_mode": self.eps_mode, "lamb_coeffs": self.lamb_coeffs}

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Iterable[Any] | None = None,
        output_params: Iterable[Any] | None = None,
        scale: float = 1.0,
        grad_norms: Iterable[Any] | None = None,
    ) -> Any:
        """`grads` take the place of each `.grad`, and are divided by `scale`. `output_params` get the new values.

        Each of those two and `grad_norms` has a list for every group, or is itself the list of the only group.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.lamb_coeffs.clear()
        listed = [self._by_parameter(values) for values in (grads, output_params, grad_norms)]
        places = [(group, param) for group in self.param_groups for param in group["params"]]
        if any(group["max_grad_norm"] > 0 and norm is None for (group, _), norm in zip(places, listed[2], strict=True)):
            raise ValueError("max_grad_norm needs each gradient's norm\n  fix: pass grad_norms to step, or set it to 0")
        for (group, param), given, output, norm in zip(places, *listed, strict=True):
            grad = param.grad if given is None else given
            if grad is not None:
                excess = (norm / scale + 1e-6) / group["max_grad_norm"] if group["max_grad_norm"] > 0 else 1
                self._step_one(group, param, grad, output, scale * max(excess, 1))
        return loss

    def get_lamb_coeffs(self) -> list[float]:
        return [ratio.item() for ratio in self.lamb_coeffs]

    def _by_parameter(self, values: Iterable[Any] | None) -> list[Any]:
        count = sum(len(group["params"]) for group in self.param_groups)
        if values is None:
            return [None] * count
        flat = [item for entry in values for item in (entry if isinstance(entry, list) else [entry])]
        if len(flat) != count:
            raise ValueError(f"step got a list of {len(flat)} items for {count} parameters\n  fix: pass one for each")
        return flat

    def _step_one(
        self, group: dict[str, Any], param: Tensor, grad: Tensor, output: Tensor | None, scale: float
    ) -> None:
        state = self.state[param] or {"step": 0, **{key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}}
        tensors = param, param.new_empty(0) if output is None else output, state["exp_avg"], state["exp_avg_sq"], grad
        beta1, beta2 = group["betas"]
        before = group["lr"], beta1, beta2, group["max_coeff"], group["min_coeff"], group["eps"], scale
        after = self.eps_mode, group["bias_correction"], group["weight_decay"]
        self.lamb_coeffs.append(lamb(*tensors, *before, state["step"] + 1, *after))
        state["step"] += 1
        self.state[param] = state
