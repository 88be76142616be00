"""Turns an index of the first axis into what the ops decode."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

Rows = int | slice | Sequence[Any] | torch.Tensor

# torch takes uint8 as a mask.
_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8)
_WANTED = "an integer, a slice, or a list or tensor of signed integers"


def _as_integers(rows: Rows) -> torch.Tensor:
    # In x[rows], a tuple indexes several axes.
    if isinstance(rows, tuple):
        raise TypeError(f"rows is a tuple, and must be {_WANTED}\n  fix: pass list(rows)")
    if isinstance(rows, int) and not -(2**63) <= rows < 2**63:
        raise IndexError(f"row {rows} is out of range")
    # torch takes no NumPy array that runs backwards.
    if any(stride < 0 for stride in getattr(rows, "strides", ())):
        rows = copy.copy(rows)
    try:
        index = rows if isinstance(rows, torch.Tensor) else torch.tensor(rows, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"rows must be {_WANTED}: {error}") from None
    is_empty_list = isinstance(rows, Sequence) and index.numel() == 0
    if index.dtype not in _INDEX_TYPES and not is_empty_list:
        raise TypeError(
            f"rows holds {index.dtype}, and must be {_WANTED}\n  fix: for a mask, pass mask.nonzero()[:, 0]"
        )
    return index.long()


def resolve(rows: Rows, length: int, device: torch.device) -> torch.Tensor:
    """The places that `rows` names on an axis of `length`: int64, on `device`, and counted from the front."""
    if isinstance(rows, slice):
        places = range(length)[rows]
        step = places.step if len(places) > 1 else 1
        return torch.arange(places.start, places.start + len(places) * step, step, device=device)
    index = _as_integers(rows)
    if index.numel() == 0:
        return index.to(device)
    # A graph cannot wait for the check. There the op fills a row that is out of range with NaN.
    if not (index.is_cuda and torch.cuda.is_current_stream_capturing()):
        lowest, highest = torch.stack(torch.aminmax(index)).tolist()
        if lowest < -length or highest >= length:
            raise IndexError(f"row {highest if highest >= length else lowest} is out of range for {length} rows")
        if lowest >= 0:
            return index.to(device)
    return torch.where(index < 0, index + length, index).to(device)


def expand(index: torch.Tensor, rows_each: int) -> torch.Tensor:
    """The ops' rows, where each place on the first axis holds `rows_each` of them."""
    if rows_each != 1:
        index = index.unsqueeze(-1) * rows_each + torch.arange(rows_each, device=index.device)
    return index.contiguous().view(-1)


def pick_codes(row: torch.Tensor, columns: torch.Tensor, bits: int) -> torch.Tensor:
    """The codes at `columns` of one packed row, each as a row of its own. No code touches more than two bytes."""
    start = columns * bits
    low, high = row[start // 8].long(), row[(start + bits - 1) // 8].long()
    code = ((low | high << 8) >> (start % 8)) & (2**bits - 1)
    return torch.stack([(code >> shift) & 0xFF for shift in range(0, bits, 8)], dim=-1).to(torch.uint8)
