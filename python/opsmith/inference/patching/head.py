"""The output head on our kernels."""

import contextlib
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import native, versions
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.matrix import Matrix
from opsmith.inference.patching import modes, provenance
from opsmith.inference.patching.override import Override, has_own_method
from opsmith.inference.patching.watch import Watch

# The op takes the head of a decoding step. A prompt's is left to the Linear.
_MOST_TOKENS = {"cpu": 32, "cuda": 64}
# For more, cuBLAS reads a 16-bit head faster than the op does, and there is no norm or residual to fuse.
_MOST_TOKENS_OF_PLAIN_HEAD = 8


class _BoundHead:
    """`matrix` is None if the Linear needs the stock code."""

    def __init__(self, linear: Any) -> None:
        self.op = native.load_op()
        code = provenance.provenance_of([(nn.Linear, "forward")])
        self.watch = Watch(linear, code)
        self.matrix: Matrix | None = None
        if code.patched is None:
            with contextlib.suppress(UnsupportedError):
                self.matrix = Matrix(parts.projection(linear))

    def output_dtype(self, matrix: Matrix, x: Tensor) -> torch.dtype | None:
        """None for a large product or a mistake, which torch is better at."""
        if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.device != matrix.device:
            return None
        most_tokens = _MOST_TOKENS[matrix.device_type]
        if x.is_cuda and matrix.is_as_torch_reads_it and matrix.dtype != torch.float32:
            most_tokens = _MOST_TOKENS_OF_PLAIN_HEAD
        if x.shape[-1:] != (matrix.columns,) or x.numel() > most_tokens * matrix.columns:
            return None
        if x.dtype not in native.FLOAT_TYPES or modes.records_gradients(chain([x], self.watch.tensors())):
            return None
        return versions.autocast_dtype(matrix.device_type) or (x.dtype if x.dtype == matrix.dtype else None)


class HeadForward(Override):
    label = "head"
    _bound: _BoundHead | None = None

    def release(self) -> None:
        self._bound = None

    def __call__(self, input: Tensor) -> Any:  # the argument's name is nn.Linear's
        if not self.active or modes.is_transforming():
            return self.stock(input)
        linear = self.__self__
        bound = None if linear.training or modes.is_intercepting() else self._bind(linear)
        matrix = None if bound is None else bound.matrix
        if bound is None or matrix is None or (dtype := bound.output_dtype(matrix, input)) is None:
            self.stats.count("head", "stock")
            return self.stock(input)
        out = input.new_empty((*input.shape[:-1], matrix.rows), dtype=dtype)
        matrix.multiply(bound.op, input, out)
        self.stats.count("head", matrix.device_type)
        return out

    def _bind(self, linear: nn.Linear) -> _BoundHead | None:
        bound = self._bound
        if bound is None or not bound.watch.unchanged(linear):
            bound = self._bound = None
            if all(map(native.may_synchronize, linear.parameters())):
                bound = self._bound = _BoundHead(linear)
        return bound


def accelerate_head(head: nn.Module) -> None:
    """Takes over each plain Linear in `head`. XTTS's head is a norm followed by one."""
    for linear in head.modules():
        if type(linear) is nn.Linear and not has_own_method(linear, "forward"):
            HeadForward.on(linear)
