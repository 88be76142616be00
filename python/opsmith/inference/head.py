"""The output head on our kernels."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import gradients, native, versions
from opsmith.inference.family import Projection, UnsupportedError
from opsmith.inference.override import ForwardOverride, has_own_forward
from opsmith.inference.watch import Watch
from opsmith.inference.weights import CompactCopies, SequenceCount, matrices_alike

# For more, cuBLAS reads a 16-bit head faster than the op does, and there is no norm or residual to fuse.
_MOST_TOKENS_OF_PLAIN_HEAD = 8


class _BoundHead:
    def __init__(self, linear: Any, sequences: SequenceCount) -> None:
        self.op = native.load_op()
        (self.matrix,) = matrices_alike(self.op, [Projection(linear.weight, linear.bias, transposed=False)])
        self.copies = CompactCopies(self.op, [self.matrix], sequences)
        self.watch = Watch(linear)
        self._device = linear.weight.device
        self._device_type = self._device.type
        self._most_tokens = native.MOST_TOKENS[self._device_type]
        if self._device_type == "cuda" and type(linear.weight) is nn.Parameter and linear.weight.element_size() == 2:
            self._most_tokens = _MOST_TOKENS_OF_PLAIN_HEAD

    def output_dtype(self, x: Tensor) -> torch.dtype | None:
        """None for a large product or a mistake, which torch is better at."""
        matrix = self.matrix
        if type(x) is not Tensor or x.device != self._device or x.shape[-1:] != (matrix.columns,):
            return None
        if x.numel() > self._most_tokens * x.shape[-1] or x.dtype not in native.FLOAT_TYPES:
            return None
        return versions.autocast_dtype(self._device_type) or (x.dtype if x.dtype == matrix.dtype else None)


class HeadForward(ForwardOverride):
    _bound: _BoundHead | None = None

    def release(self) -> None:
        self._bound = None

    def __call__(self, input: Tensor) -> Tensor:  # the argument's name is nn.Linear's
        linear = self.__self__
        wants_torch_ops = linear.training or versions.is_transforming()
        bound = None if wants_torch_ops else self._bind(linear)
        dtype = None if bound is None else bound.output_dtype(input)
        if bound is None or dtype is None:
            stock: Tensor = self.stock(input)
            return stock
        if torch.is_grad_enabled() and gradients.are_hooked(bound.watch.parameters):
            return nn.Linear.forward(linear, input)
        if not bound.copies.refresh():
            self.release()
            return self(input)
        matrix = bound.matrix
        out = input.new_empty((*input.shape[:-1], matrix.rows), dtype=dtype)
        bound.op.multiply(input.float().contiguous(), matrix.handle, out)
        return gradients.attach([out], input, bound.watch.parameters, lambda x: [nn.Linear.forward(linear, x)])[0]

    def _bind(self, linear: nn.Linear) -> _BoundHead | None:
        bound = self._bound
        if bound is None or not bound.watch.unchanged(thorough=False):
            bound = self._bound = None
            readable = native.can_read(linear.weight) and (linear.bias is None or native.can_read(linear.bias))
            if readable and native.may_synchronize(linear.weight):
                with contextlib.suppress(UnsupportedError):
                    bound = self._bound = _BoundHead(linear, self.sequences)
        return bound


def accelerate_head(head: nn.Module, sequences: SequenceCount) -> None:
    """Takes over each plain Linear in `head`. XTTS's head is a norm followed by one."""
    for linear in head.modules():
        if type(linear) is nn.Linear and not has_own_forward(linear):
            HeadForward(linear, sequences).install()
