"""DeepSpeed's `ragged_ops` module: host buffers and views, which need no native code."""

from collections.abc import Sequence

import torch
from torch import Tensor


def allocate_fast_host_buffer(mirror: Tensor) -> Tensor:
    """It is page-locked if it mirrors a GPU's tensor."""
    return torch.zeros(mirror.shape, dtype=mirror.dtype, device="cpu", pin_memory=mirror.is_cuda)


def allocate_view_like(
    shape: Sequence[int], strides: Sequence[int], example: Tensor, buffer: Tensor, offset: int
) -> Tensor:
    """`offset` counts bytes. The view keeps `buffer` alive."""
    elements = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    end = offset + elements * example.element_size()
    if offset < 0 or end > buffer.nbytes:
        raise ValueError(f"the view takes bytes {offset} to {end}, but the buffer has {buffer.nbytes}")
    return buffer.view(-1).view(torch.uint8)[offset:end].view(example.dtype).as_strided(shape, strides)


def allocate_view_on(like: Tensor, buffer: Tensor, offset: int) -> Tensor:
    return allocate_view_like(like.shape, like.stride(), like, buffer, offset)
