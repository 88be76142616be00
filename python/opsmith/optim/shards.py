"""DTensors, such as FSDP2's parameters. They are known by their attributes: their module is slow to import."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

_LOCAL = attrgetter("_local_tensor")
_PLACEMENTS = attrgetter("_spec.placements")


class Sharding(NamedTuple):
    """The axes of a device mesh along which ranks hold different parts of a tensor. Along the rest they hold copies."""

    mesh: Any
    axes: tuple[int, ...]

    def coordinate(self) -> tuple[int, ...]:
        """Which part this rank holds."""
        place = self.mesh.get_coordinate()
        return tuple(place[axis] for axis in self.axes) if place else ()

    def sum_over_parts(self, value: torch.Tensor) -> torch.Tensor:
        total = value.to(self.mesh.device_type)
        for axis in self.axes:
            torch.distributed.all_reduce(total, group=self.mesh.get_group(axis))
        return total


def is_distributed(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def sharding_of(tensor: Any) -> Sharding | None:
    if not is_distributed(tensor):
        return None
    axes = tuple(axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate())
    return Sharding(tensor.device_mesh, axes)


def placements_of(tensor: Any) -> tuple[Any, ...] | None:
    return tuple(tensor.placements) if is_distributed(tensor) else None


def local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """Whatever is not a DTensor stays as it is."""
    try:
        return list(map(_LOCAL, tensors))
    except AttributeError:
        return list(map(local, tensors))


def local_gradients(params: Sequence[Any], grads: Sequence[Any]) -> list[torch.Tensor]:
    """Tensor parallelism leaves some gradients as partial sums, or still on their way."""
    if list(map(_PLACEMENTS, params)) != list(map(_PLACEMENTS, grads)):
        grads = [grad.redistribute(placements=param.placements) for param, grad in zip(params, grads, strict=True)]
    parts = locals_of(grads)
    if set(map(type, parts)) != {torch.Tensor}:
        parts = [part.wait() if hasattr(part, "wait") else part for part in parts]
    return parts


def mark_written(tensors: Sequence[Any]) -> None:
    """The bridge raises the versions of the local tensors, but autograd watches those of the DTensors."""
    written = list(filter(is_distributed, tensors))
    try:
        torch.autograd.graph.increment_version(written)
    except (TypeError, RuntimeError):  # Older versions take one tensor.
        for tensor in written:
            torch.autograd.graph.increment_version(tensor)
