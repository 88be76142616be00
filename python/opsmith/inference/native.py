"""The op, and what it can take."""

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


def load_op() -> Any:
    return load("transformer_inference")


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
