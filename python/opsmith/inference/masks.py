"""Attention masks, from the forms that transformers takes to the forms that the kernels take.

In between, a mask is None (causal), [sequences, keys] (causal, with zero for padding) or four-dimensional (not causal;
bool for the keys to keep, or else added to the scores). A block's sliding window applies to the first two.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opsmith.inference import native

# One mask for all blocks, or one for the blocks of each window.
Masks = Tensor | None | dict[int, Tensor | None]


def checked(mask: Tensor, sequences: int, keys: int, device: torch.device) -> Tensor:
    if mask.shape[0] == 1 and sequences > 1:
        mask = mask.expand(sequences, *mask.shape[1:])
    if mask.shape[-1] < keys or mask.shape[0] != sequences:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but must cover {sequences} sequences of {keys} positions, "
            "cached ones included"
        )
    return mask if mask.device == device else mask.to(device)


def bidirectional(mask: Tensor | None, keys: int, device: torch.device) -> Tensor:
    if mask is None:
        return torch.ones((1, 1, 1, keys), dtype=torch.bool, device=device)
    return mask if mask.dim() == 4 else (mask != 0)[:, None, None]


def of_packed_sequences(positions: Tensor) -> Tensor | None:
    """Keeps apart the runs of consecutive positions in each row. None if every row is one run."""
    breaks = positions.diff(dim=-1, prepend=positions[:, :1] - 1) != 1
    if native.may_synchronize(breaks) and not breaks.any():
        return None
    runs = breaks.cumsum(-1)
    return (runs[:, None, :, None] == runs[:, None, None, :]).tril()


def kind_of_layer(window: int) -> str:
    """transformers' name for it."""
    return "sliding_attention" if window else "full_attention"


def by_window(windows: Sequence[int], mask_for: Callable[[int], Tensor | None]) -> Masks:
    found = {window: mask_for(window) for window in set(windows)}
    first = found[windows[0]]
    return first if all(mask is first for mask in found.values()) else found


def within(visible: Tensor, window: int) -> Tensor:
    """Hides what lies beyond the window. The queries of `visible` are the last of its keys."""
    queries, keys = visible.shape[-2:]
    return visible.triu(keys - queries + 1 - window) if 0 < window < keys else visible


def for_kernels(mask: Tensor | None, sizes: tuple[int, int, int], dropped: int) -> Tensor | None:
    """`sizes` are the sequences, heads and queries. A 2-D mask also covers the positions that the cache has dropped."""
    if mask is None:
        return None
    if mask.dim() == 2:
        mask = mask[:, dropped:] if dropped else mask
        return mask if mask.dtype in (torch.int64, torch.bool) else mask != 0
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    return bias.float().expand(*sizes, -1)
