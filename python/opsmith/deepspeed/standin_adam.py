"""The stand-in's `deepspeed.ops.adam`: DeepSpeed's arguments and defaults on opsmith.optim."""

from typing import Any

import torch

from opsmith.optim import Adam
from opsmith.optim.base import Params


def _set_bias_correction(optimizer: Adam, bias_correction: bool) -> None:
    optimizer.defaults["bias_correction"] = bias_correction
    for group in optimizer.param_groups:
        group.setdefault("bias_correction", bias_correction)


class DeepSpeedCPUAdam(Adam):
    """Unlike DeepSpeed's, it honours `amsgrad`."""

    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        dtype = torch.float32 if fp32_optimizer_states else None
        super().__init__(
            model_params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adamw_mode, state_dtype=dtype
        )
        _set_bias_correction(self, bias_correction)


class FusedAdam(Adam):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no AMSGrad variant\n  fix: use opsmith.optim.AdamW(amsgrad=True)")
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay=adam_w_mode)
        _set_bias_correction(self, bias_correction)
        self.set_grad_none = set_grad_none

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"set_grad_none": self.set_grad_none}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)
