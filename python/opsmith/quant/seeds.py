"""Seeds for stochastic rounding, from torch's generators."""

from typing import Any

import torch

Seed = int | torch.Tensor

ROUND_TO_NEAREST = -1


def draw_seed(device: torch.device) -> Seed:
    """A CUDA graph would replay a number, so there the seed is a tensor that each replay draws anew on the GPU."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return torch.randint(2**63 - 1, (), device=device)
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def taking(seed: Seed, op: Any, function: str) -> Any:
    """The variant of an op's function that takes this kind of seed."""
    return getattr(op, f"{function}_seeded" if isinstance(seed, torch.Tensor) else function)
