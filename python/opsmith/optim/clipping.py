"""What multiplies every gradient in a step: the inverse of a loss scale, and clipping. Nothing here waits for a GPU."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from opsmith.optim.hyperparameters import to_number
from opsmith.optim.native import load_op
from opsmith.optim.shards import Sharding

_PARTIAL_SUMS = 1024
_NORM_EPSILON = 1e-6  # clip_grad_norm_'s


class Gradients(NamedTuple):
    """Plain tensors on one device. With `sharding`, other ranks hold the rest of them."""

    tensors: Sequence[torch.Tensor]
    device: torch.device
    sharding: Sharding | None = None


class Scaling(NamedTuple):
    """The op's arguments of these names, each to pass through `native.on_device`, and the norm before clipping."""

    grad_factor: torch.Tensor | None
    skip: torch.Tensor | None
    norm: torch.Tensor | None


def check_max_norm(max_grad_norm: Any) -> float | None:
    """Infinity measures the norm without clipping."""
    if max_grad_norm is None or (isinstance(max_grad_norm, float) and max_grad_norm == torch.inf):
        return max_grad_norm
    limit = to_number("max_grad_norm", max_grad_norm)
    if limit == 0:
        raise ValueError("max_grad_norm is 0, which would erase every gradient\n  fix: pass None for no clipping")
    return limit


def scaling_for(optimizer: torch.optim.Optimizer, batches: Iterable[Gradients], max_norm: float | None) -> Scaling:
    """There must be a batch. GradScaler lends the optimizer `grad_scale` and `found_inf` for the step."""
    scale, skip = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    unscale = None if scale is None else torch.as_tensor(scale).double().reciprocal().reshape(())
    if max_norm is None:
        return Scaling(None if unscale is None else unscale.float(), skip, None)
    norm = _total_squares(batches).sqrt()
    if unscale is not None:
        unscale = unscale.to(norm.device)
        norm = norm * unscale
    if max_norm == torch.inf:
        return Scaling(None if unscale is None else unscale.float(), skip, norm.float())
    factor = (max_norm / (norm + _NORM_EPSILON)).clamp(max=1.0)
    return Scaling((factor if unscale is None else factor * unscale).float(), skip, norm.float())


@contextlib.contextmanager
def forgetting_scale_on_error(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """GradScaler takes its attributes back only if the step returns, and would multiply the next scale by this one."""
    try:
        yield
    except BaseException:
        if vars(optimizer).pop("found_inf", None) is not None:
            vars(optimizer).pop("grad_scale", None)
        raise


def _total_squares(batches: Iterable[Gradients]) -> torch.Tensor:
    sums: dict[tuple[torch.device, Sharding | None], torch.Tensor] = {}
    for tensors, device, sharding in batches:
        if (device, sharding) not in sums:
            sums[device, sharding] = torch.zeros(_PARTIAL_SUMS, dtype=torch.float64, device=device)
        load_op().add_squares(tensors, sums[device, sharding])
    first, *rest = (
        partial.sum() if sharding is None else sharding.sum_over_parts(partial.sum())
        for (_, sharding), partial in sums.items()
    )
    return sum((total.to(first.device) for total in rest), first)
