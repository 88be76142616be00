"""The op, and what it can take."""

import functools
import os
from typing import Any

import torch

from opsmith.loader import load
from opsmith.quant.stored.weight import StoredWeight

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Any other subclass may give operations a meaning of its own.
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

DEVICES = ("cpu", "cuda")
# By the number that a step returns.
PATHS = ("cpu", "cuda", "cuda_persistent")


@functools.lru_cache(maxsize=1)
def _op_under(*_settings: str | None) -> Any:
    return load("transformer_inference")


def load_op() -> Any:
    """Opening it reads its files, which takes longer than binding a matrix, so it is shared while its settings stay."""
    return _op_under(*map(os.environ.get, ("OPSMITH_CPU", "OPSMITH_CUDA", "OPSMITH_CACHE")))


def prepare(device: torch.device) -> None:
    """Builds the back end for `device`, if there is one."""
    if device.type in DEVICES:
        load_op().prepare(str(device))


def can_read(parameter: object) -> bool:
    """Whether the kernels can read this parameter where it lies."""
    return (
        (type(parameter) is torch.nn.Parameter or type(parameter) is StoredWeight)
        and parameter.dtype in FLOAT_TYPES
        and parameter.device.type in DEVICES
        and parameter.layout == torch.strided
        and parameter.numel() > 0
    )


def may_synchronize(tensor: torch.Tensor) -> bool:
    """Reading a value back is an error while the caller records a CUDA graph."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
