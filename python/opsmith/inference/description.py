"""A model's parts, as they are read from its modules."""

from typing import NamedTuple

from torch import nn


class UnsupportedError(Exception):
    """The stock code has to run. The message completes "... because "."""


class Projection(NamedTuple):
    weight: nn.Parameter
    bias: nn.Parameter | None
    transposed: bool  # [inputs, outputs], as in a Conv1D

    @property
    def shape(self) -> tuple[int, int]:
        """Its outputs and inputs."""
        rows, columns = self.weight.shape[-2:]
        return (columns, rows) if self.transposed else (rows, columns)


class Norm(NamedTuple):
    """LayerNorm, or without a bias RMSNorm."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    epsilon: float
