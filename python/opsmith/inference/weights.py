"""Weights as the kernels read them: row by row, and in 16 bits where that loses nothing."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opsmith.inference import native

_TRANSPOSED = "_opsmith_transposed"


def lay_out(parameter: nn.Parameter, *, transposed: bool = False) -> Tensor:
    """Makes the parameter, or its transpose, contiguous in place and returns that. Values and shape do not change.

    It is aligned too, which weights mapped from a safetensors file need not be.
    """
    with torch.inference_mode(parameter.is_inference()):
        view = parameter.detach().t() if transposed else parameter.detach()
        if view.is_contiguous() and view.data_ptr() % 16 == 0:
            return view
        copy = view.clone(memory_format=torch.contiguous_format)
        if copy.is_cuda:
            # Other streams may be reading the old memory, or be about to read the new.
            torch.cuda.synchronize(copy.device)
        parameter.data = copy.t() if transposed else copy
        vars(parameter)[_TRANSPOSED] = transposed
        return parameter.detach().t() if transposed else parameter.detach()


def _restore_before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimizers pair a weight with its gradient and moments by memory order, and those have the stock layout."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if getattr(parameter, _TRANSPOSED, False):
                lay_out(parameter)


register_optimizer_step_pre_hook(_restore_before_step)


class SequenceCount:
    """How many sequences a model has begun. Its stack and its head share one."""

    def __init__(self) -> None:
        self.begun = 0


class Matrix:
    """`weight` and `bias` are the parameters' own memory. `compact` is `weight`, or an exact 16-bit copy of it."""

    def __init__(self, op: Any, weight: nn.Parameter, bias: nn.Parameter | None, *, transposed: bool) -> None:
        self.weight = lay_out(weight, transposed=transposed)
        self.bias = None if bias is None else lay_out(bias)
        self.compact = self.weight
        if self.weight.dtype == torch.float32 and native.may_synchronize(self.weight):
            # The copy only saves time, so there need not be room for it.
            with contextlib.suppress(torch.cuda.OutOfMemoryError), torch.inference_mode(False):
                self._make_copy(op)

    def _make_copy(self, op: Any) -> None:
        row = self.weight[0]
        for dtype in (torch.float16, torch.bfloat16):
            if torch.equal(row.to(dtype).float(), row):
                copy = self.weight.to(dtype)
                if _narrow_all(op, [(self.weight, copy)]):
                    self.compact = copy
                    return


def _narrow_all(op: Any, pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Brings each copy up to date, and says whether all are exact."""
    inexact = torch.zeros((), dtype=torch.int32, device=pairs[0][0].device)
    for wide, copy in pairs:
        op.narrow(wide, copy, inexact)
    return not inexact.item()


class CompactCopies:
    """Keeps 16-bit copies true to their weights.

    torch does not count writes through `.data`, NumPy or an inference tensor, so the contents are compared once for
    each new sequence. That takes as long as three tokens.
    """

    def __init__(self, op: Any, matrices: Sequence[Matrix], sequences: SequenceCount) -> None:
        self._op = op
        self._pairs = [(matrix.weight, matrix.compact) for matrix in matrices if matrix.compact is not matrix.weight]
        self._sequences = sequences
        self._compared_at = sequences.begun

    def refresh(self) -> bool:
        """False if a weight no longer fits its copy's type."""
        begun = self._sequences.begun
        if self._pairs and self._compared_at != begun and native.may_synchronize(self._pairs[0][0]):
            if not _narrow_all(self._op, self._pairs):
                return False
            self._compared_at = begun
        return True
