"""What a model family tells the engine about one model."""

from dataclasses import dataclass

from torch import nn


class UnsupportedError(Exception):
    """The stock code has to run. The message completes "... because "."""


@dataclass(frozen=True)
class Projection:
    weight: nn.Parameter
    bias: nn.Parameter | None
    transposed: bool  # stored [inputs, outputs]


@dataclass(frozen=True)
class BlockDescription:
    attention_norm: nn.LayerNorm
    qkv: Projection
    output: Projection
    scale: float
    mlp_norm: nn.LayerNorm
    up: Projection
    down: Projection
    activation: str  # the op's name for it


@dataclass(frozen=True)
class StackDescription:
    blocks: list[BlockDescription]
    final_norm: nn.LayerNorm
    heads: int
    head_size: int
