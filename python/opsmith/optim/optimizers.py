"""The optimizers' arguments: torch's, in torch's order, and then opsmith's. docs/optimizers.md describes them."""

from typing import Any

import torch

from opsmith.optim.base import NativeOptimizer, Params
from opsmith.optim.hyperparameters import moment_keys, to_number
from opsmith.optim.storage import can_step

Scalar = float | torch.Tensor


class Adam(NativeOptimizer, torch.optim.Adam):
    """torch.optim.Adam in one pass over memory. `foreach`, `fused` and `capturable` change nothing."""

    _rule = "adam"

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        state_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, state_dtype, master_weights, max_grad_norm, stochastic_rounding, seed)


class AdamW(Adam, torch.optim.AdamW):
    """torch.optim.AdamW in one pass over memory. `foreach`, `fused` and `capturable` change nothing."""

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            state_dtype=state_dtype,
            master_weights=master_weights,
            max_grad_norm=max_grad_norm,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in torch, Adam's checkpoint does not turn AdamW into Adam."""
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class Lion(NativeOptimizer):
    """Steps by the sign of an interpolated momentum, with decoupled weight decay. It keeps one moment."""

    _rule = "lion"

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        state_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, state_dtype, master_weights, max_grad_norm, stochastic_rounding, seed)


class Adagrad(NativeOptimizer, torch.optim.Adagrad):
    """torch.optim.Adagrad in one pass over memory, for dense gradients. `foreach` and `fused` change nothing."""

    _rule = "adagrad"

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        to_number("initial_accumulator_value", initial_accumulator_value)
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, state_dtype, master_weights, max_grad_norm, stochastic_rounding, seed)
        # torch's Adagrad has its state from the start, and expects to find it in a checkpoint.
        with torch.no_grad():
            for group in self.param_groups:
                for param in filter(can_step, group["params"]):
                    self._storage().complete(param, self.state[param], moment_keys(self._rule, group))

    def share_memory(self) -> None:
        """Moves the sums to shared memory."""
        for state in self.state.values():
            if "sum" in state:
                state["sum"].share_memory_()
