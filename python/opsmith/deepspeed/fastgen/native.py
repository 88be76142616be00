"""What FastGen's op modules share."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from opsmith.loader import load

# By DeepSpeed's ActivationType.
ACTIVATIONS = {0: "gelu_tanh", 1: "relu", 2: "silu", 6: "identity"}
GATED_ACTIVATIONS = {3: "gelu_tanh", 4: "relu", 5: "silu"}


@functools.cache
def op() -> Any:
    return load("transformer_inference")


def activation_name(code: int, names: dict[int, str]) -> str:
    if code not in names:
        raise ValueError(f"the activation must be one of {list(names)}, but is {code!r}")
    return names[code]


def workspace(floats: int, beside: Tensor) -> Tensor:
    """torch's allocator keeps it from other streams until the kernels have run."""
    return torch.empty(floats, dtype=torch.float32, device=beside.device)


def with_workspace(function: Callable[..., int], first: Tensor, *others: Any) -> None:
    """Without a workspace, such a function only says how large one must be."""
    function(first, *others, workspace(function(first, *others, None), first))


def left_out(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            f"opsmith has no {name}, which no model of DeepSpeed's calls\n"
            "  fix: run `opsmith disable`, and do not call opsmith.deepspeed.enable(), to get DeepSpeed's own op"
        )

    return refuse
