"""Weights as the kernels read them: row by row, and in 16 bits where that loses nothing."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opsmith.inference import native
from opsmith.inference.family import Projection, UnsupportedError
from opsmith.inference.quantized_weight import QuantizedWeight

_TRANSPOSED = "_opsmith_transposed"


def lay_out(parameter: nn.Parameter, *, transposed: bool = False) -> Tensor:
    """Makes the parameter, or its transpose, contiguous in place and returns that. Values and shape do not change.

    It is aligned too, which weights mapped from a safetensors file need not be. A quantized one is left alone.
    """
    with torch.inference_mode(parameter.is_inference()):
        view = parameter.detach().t() if transposed else parameter.detach()
        if isinstance(view, QuantizedWeight) or (view.is_contiguous() and view.data_ptr() % 16 == 0):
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
    """A projection as the op reads it. `bias` and `weight`, [outputs, inputs], are the parameters' own memory.

    `handle` is the op's matrix of `compact`, which is `weight` or an exact 16-bit copy of it.
    """

    def __init__(self, op: Any, weight: Tensor, compact: Tensor, bias: nn.Parameter | None) -> None:
        self.weight, self.compact = weight, compact
        self.bias = None if bias is None else lay_out(bias)
        self.rows, self.columns = weight.shape
        self.dtype, self.device = weight.dtype, weight.device
        if isinstance(weight, QuantizedWeight):
            format, scales = weight.quantized.format, weight.quantized.scales
            self.handle = op.quantized_matrix(format, weight.codes, scales, self.columns, self.bias)
        else:
            self.handle = op.matrix(compact, self.bias)

    def full(self) -> Tensor:
        """The weight for torch's products. A quantized one is decoded afresh."""
        return self.weight.decoded() if isinstance(self.weight, QuantizedWeight) else self.weight


def matrices_alike(op: Any, projections: Sequence[Projection]) -> list[Matrix]:
    """Matrices of one type or format, as the op needs those that share an input. Raises UnsupportedError otherwise."""
    if len({_storage_of(each) for each in projections}) != 1:
        raise UnsupportedError("matrices that share an input differ in type or format")
    weights = [lay_out(each.weight, transposed=each.transposed) for each in projections]
    compact = _exact_copies(op, weights) or weights
    return [Matrix(op, weights[index], compact[index], each.bias) for index, each in enumerate(projections)]


def _storage_of(projection: Projection) -> tuple[torch.dtype, str | None]:
    weight: Tensor = projection.weight
    if not isinstance(weight, QuantizedWeight):
        return weight.dtype, None
    if not weight.is_whole() or weight.transposed != projection.transposed:
        raise UnsupportedError("a weight is a slice or the transpose of a quantized one")
    return weight.dtype, weight.quantized.format


def _exact_copies(op: Any, weights: Sequence[Tensor]) -> list[Tensor] | None:
    first = weights[0]
    if first.dtype != torch.float32 or isinstance(first, QuantizedWeight) or not native.may_synchronize(first):
        return None
    # The copies only save time, so there need not be room for them.
    with contextlib.suppress(torch.cuda.OutOfMemoryError), torch.inference_mode(False):
        for dtype in (torch.float16, torch.bfloat16):
            if all(torch.equal(weight[0].to(dtype).float(), weight[0]) for weight in weights):
                copies = [weight.to(dtype) for weight in weights]
                if _narrow_all(op, list(zip(weights, copies, strict=True))):
                    return copies
    return None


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
