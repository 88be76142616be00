"""What a model family tells the engine about one model."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn


class UnsupportedError(Exception):
    """The stock code has to run. The message completes "... because "."""


@dataclass(frozen=True)
class Projection:
    weight: nn.Parameter
    bias: nn.Parameter | None
    transposed: bool  # [inputs, outputs], as in a Conv1D


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or without a bias RMSNorm."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    epsilon: float


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int


@dataclass(frozen=True)
class BlockDescription:
    attention_norm: Norm
    qkv: tuple[Projection, ...]  # one for all, or one each
    output: Projection
    heads: Heads
    scale: float
    mlp_norm: Norm
    up: tuple[Projection, ...]  # one, or a gate and one
    down: Projection
    activation: str  # the op's name for it
    head_norms: tuple[Norm, ...] = ()  # of queries and of keys
    window: int = 0  # how many positions a query sees, its own included; 0 for all


class Rotation(NamedTuple):
    """How one call turns its queries and keys."""

    positions: Tensor  # int64, [sequences, queries], contiguous
    frequencies: Tensor  # float32, [head size / 2]
    amplitude: float


class Rope(Protocol):
    @property
    def steady_below(self) -> float:
        """A sequence with fewer positions than this keeps the frequencies and amplitude that it began with."""

    def require_usable(self) -> Tensor:
        """The frequencies as they are now, or UnsupportedError."""

    def at(self, x: Tensor, positions: Tensor) -> Rotation:
        """For the input `x`. It changes the model as a stock call would, or raises UnsupportedError."""


@dataclass(frozen=True)
class StackDescription:
    blocks: list[BlockDescription]
    final_norm: Norm | None
    rope: Rope | None = None
    # Past this many positions the stock code applies some window in a way of its own, and has to run.
    most_positions: int | None = None
