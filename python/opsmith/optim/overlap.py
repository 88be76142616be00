"""Which parameters may share memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key", int, tuple[int, int])


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        reach = tensor.numel()
    else:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()


def find_overlaps(tensors: Mapping[Key, torch.Tensor]) -> list[list[Key]]:
    """The sorted keys of each set of two or more tensors whose address ranges touch, directly or through others.

    Tensors that interleave, as the columns of a matrix do, count as touching.
    """
    by_device = defaultdict(list)
    for key, tensor in tensors.items():
        if tensor.numel():
            by_device[tensor.device].append((_extent(tensor), key))
    clusters: list[list[Key]] = []
    for extents in by_device.values():
        reached = -1
        for (start, end), key in sorted(extents):
            if start >= reached:
                clusters.append([])
            clusters[-1].append(key)
            reached = max(reached, end)
    return [sorted(cluster) for cluster in clusters if len(cluster) > 1]
