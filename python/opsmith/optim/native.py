"""The op, and what it can take."""

import functools
from typing import Any

import torch

from opsmith.loader import load

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# A float32 count, as torch keeps, would stop rising at 2^24.
COUNT_TYPE = torch.float64


@functools.cache
def load_op() -> Any:
    return load("optimizer")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(scalar: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    """`lr_factor`, `grad_factor` or `skip` as a call on `device` needs it."""
    return None if scalar is None else scalar.to(device, torch.float32)
