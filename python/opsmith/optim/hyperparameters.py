"""A parameter group's settings: checked, and turned into the op's arguments."""

import math
from typing import Any, NamedTuple

import torch

from opsmith.optim.native import is_capturing

Group = dict[str, Any]

_LARGEST = torch.finfo(torch.float32).max
# A schedule that falls to zero can pass it by a rounding error.
_LR_SLACK = 1e-12


class MomentKeys(NamedTuple):
    """The state keys behind the op's lists of these names. None stands for an empty list."""

    first: str | None = None
    second: str | None = None
    peak: str | None = None


def moment_keys(rule: str, group: Group) -> MomentKeys:
    if rule == "lion":
        return MomentKeys(first="exp_avg")
    if rule == "adagrad":
        return MomentKeys(second="sum")
    return MomentKeys("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group.get("amsgrad") else None)


def name_parameter(group: Group, group_index: int, index: int) -> str:
    names = group.get("param_names", ())
    name = f" ({names[index]!r})" if len(names) == len(group["params"]) else ""
    return f"parameter {index}{name} of group {group_index}"


def to_number(name: str, value: Any, below: float = _LARGEST) -> float:
    """`value`, which may be a tensor, as a float from 0 up to but not including `below`."""
    if isinstance(value, torch.Tensor):
        if is_capturing(value.device):
            raise ValueError(f"{name} is on the GPU, and cannot be read while a graph is captured\n  fix: pass a float")
        if value.numel() == 1:
            value = value.item()
    try:
        number = math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not 0 <= number < below:
        needed = "a finite number, 0 or more" if below == _LARGEST else f"a number from 0 to less than {below:g}"
        raise ValueError(f"{name} is {value!r}\n  fix: set it to {needed}")
    return number


def scalar_arguments(rule: str, group: Group, group_index: int) -> dict[str, Any]:
    """The arguments of the op's `step` that come from a group. Raises ValueError if the group is invalid.

    They are rule, lr, lr_factor, beta1, beta2, eps, weight_decay, lr_decay, bias_correction and maximize.
    A learning rate on a GPU is not read: it becomes `lr_factor`, which the caller passes through `native.on_device`.
    """
    try:
        return _read(rule, group)
    except KeyError as error:
        raise ValueError(f"group {group_index} has no {error}\n  fix: set it, as in optimizer.defaults") from None
    except ValueError as error:
        raise ValueError(f"in group {group_index}, {error}") from None


def _read(rule: str, group: Group) -> dict[str, Any]:
    if group.get("differentiable"):
        raise ValueError("differentiable is True, but autograd cannot see into the step\n  fix: use torch.optim")
    lr = group["lr"]
    if isinstance(lr, float) and -_LR_SLACK < lr < 0:
        lr = 0.0
    stays_on_gpu = isinstance(lr, torch.Tensor) and lr.is_cuda and lr.numel() == 1
    beta1, beta2 = (0.0, 0.0) if rule == "adagrad" else _read_betas(group["betas"])
    return {
        "rule": "adamw" if rule == "adam" and group.get("decoupled_weight_decay") else rule,
        "lr": 1.0 if stays_on_gpu else to_number("lr", lr),
        "lr_factor": lr if stays_on_gpu else None,
        "beta1": beta1,
        "beta2": beta2,
        "eps": 0.0 if rule == "lion" else to_number("eps", group["eps"]),
        "weight_decay": to_number("weight_decay", group["weight_decay"]),
        "lr_decay": to_number("lr_decay", group["lr_decay"]) if rule == "adagrad" else 0.0,
        # DeepSpeed's checkpoints bring this key.
        "bias_correction": bool(group.get("bias_correction", True)),
        "maximize": bool(group.get("maximize")),
    }


def _read_betas(betas: Any) -> tuple[float, float]:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise ValueError(f"betas is {betas!r}\n  fix: set it to a pair of numbers, such as (0.9, 0.999)") from None
    return to_number("betas[0]", beta1, below=1), to_number("betas[1]", beta2, below=1)
