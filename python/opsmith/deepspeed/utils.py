"""DeepSpeed's `utils` module."""

from collections.abc import Sequence

import torch
from torch import Tensor


def byte_view(tensor: Tensor) -> Tensor:
    """The bytes of a contiguous tensor. An axis of one element may have any stride, which `view` would refuse."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def cast_to_byte_tensor(tensors: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    if isinstance(tensors, Tensor):
        return byte_view(tensors.contiguous())
    return [byte_view(tensor.contiguous()) for tensor in tensors]
