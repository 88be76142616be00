"""DeepSpeed's `fused_lamb` module."""

import torch
from torch import Tensor

from opsmith.deepspeed.stepping import shaped_like
from opsmith.optim.native import load_op


def lamb(
    p: Tensor,
    p_copy: Tensor,
    m: Tensor,
    v: Tensor,
    g: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    decay: float,
) -> Tensor:
    """Returns the trust ratio, on the device. A `p_copy` that is not empty gets the new values too.

    `mode` 0 puts eps inside the square root.
    """
    param, master = (shaped_like(p, p_copy), p) if p_copy.numel() else (p, None)
    sums = torch.empty(2, 1024, dtype=torch.float64, device=p.device)
    ratio = torch.empty(1, dtype=torch.float32, device=p.device)
    numbers = *map(float, (lr, beta1, beta2, eps)), mode == 0, float(decay), bool(bias_correction)
    limits = float(min_coeff), float(max_coeff)
    load_op().lamb(param, g, m, v, master, sums, ratio, int(step), *numbers, 1 / float(grad_scale), *limits)
    return ratio
