"""The output head on our kernels."""

import torch
from torch import Tensor, nn

from opsmith.inference import gradients, native, versions
from opsmith.inference.override import ForwardOverride, has_own_forward
from opsmith.inference.watch import Watch
from opsmith.inference.weights import CompactCopies, Matrix, SequenceCount


class _BoundHead:
    def __init__(self, linear: nn.Linear, sequences: SequenceCount) -> None:
        self.op = native.load_op()
        self.matrix = Matrix(self.op, linear.weight, linear.bias, transposed=False)
        self.copies = CompactCopies(self.op, [self.matrix], sequences)
        self.watch = Watch(linear)


class HeadForward(ForwardOverride):
    _bound: _BoundHead | None = None

    def release(self) -> None:
        self._bound = None

    def __call__(self, input: Tensor) -> Tensor:  # noqa: A002 - the name is nn.Linear's
        linear = self.__self__
        if versions.is_compiling() or torch.jit.is_tracing() or not _suits_kernels(linear, input):
            stock: Tensor = self.stock(input)
            return stock
        bound = self._bound
        if bound is None or not (bound.watch.unchanged() and bound.copies.refresh()):
            bound = self._bound = None
            bound = self._bound = _BoundHead(linear, self.sequences)
        matrix = bound.matrix
        dtype = versions.autocast_dtype(input.device.type) or input.dtype
        out = input.new_empty((*input.shape[:-1], matrix.weight.shape[0]), dtype=dtype)
        bound.op.linear(input.contiguous(), matrix.compact, matrix.bias, out)
        weight, bias = linear.weight, linear.bias
        return gradients.attach([out], input, bound.watch.parameters, lambda x: [nn.functional.linear(x, weight, bias)])[0]


def _suits_kernels(linear: nn.Linear, x: Tensor) -> bool:
    """Anything else is either a large product or an error, and torch is better at both."""
    weight, bias = linear.weight, linear.bias
    return (
        not linear.training
        and type(x) is Tensor
        and native.can_read(weight)
        and (bias is None or native.can_read(bias))
        and x.device == weight.device
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() <= native.MOST_TOKENS[x.device.type] * x.shape[-1]
        and (x.dtype == weight.dtype or (x.dtype in native.FLOAT_TYPES and bool(versions.autocast_dtype(x.device.type))))
    )


def accelerate_head(head: nn.Module, sequences: SequenceCount) -> None:
    """Takes over each plain Linear in `head`. XTTS's head is a norm followed by one."""
    for linear in head.modules():
        if type(linear) is nn.Linear and not has_own_forward(linear):
            HeadForward(linear, sequences).install()
