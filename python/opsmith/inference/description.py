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
    adds_one: bool = False  # to its weights


class Mixture(NamedTuple):
    """A layer's routed experts. `down` has each one's matrix, or one of [experts, outputs, inputs]."""

    router: Projection
    up: list[Projection]  # all the gates and then all that they multiply; or one with each expert's two
    down: list[Projection]
    top_k: int
    activation: str


class Ends(NamedTuple):
    """What makes a stack of blocks a language model."""

    tables: list[Projection]  # of tokens, and of positions if any
    head_norm: Norm | None
    head: Projection
    table_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None
