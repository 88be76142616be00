"""Finds a model's parts by its family's row, the one that `LLM` finds a checkpoint's tensors by."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from opsmith.architectures import row_of
from opsmith.inference import versions
from opsmith.inference.description import BlockDescription, Heads, Norm, Projection, StackDescription
from opsmith.inference.families import parts
from opsmith.inference.families.call import Call, Dialect

# Runs a call of a stack on the kernels.
Forward = Callable[[nn.Module, Call], Any]


class Family:
    """`model` is always the stack of blocks, such as a `LlamaModel`. Subclasses know transformers' code for it."""

    since: tuple[int, int]  # the oldest transformers whose code the kernels stand in for
    block_class: str  # its name, after the family's prefix

    def __init__(self, stack_class: Any) -> None:
        self.row, self.stack_class = row_of(stack_class), stack_class
        self.classes = (parts.DeclaredClasses if self.row.like else parts.StockClasses)(stack_class)
        self.generator_class = self.classes.named(self.row.generator)
        self._projection_class = Conv1D if self.row.transposed else nn.Linear

    @property
    def dialect(self) -> Dialect:
        """Ask only while the class's `forward` is the shipped one."""
        raise NotImplementedError

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        raise NotImplementedError

    def scale_and_window(self, block: Any, index: int, config: Any) -> tuple[float, int]:
        """Raises UnsupportedError if a setting of the block makes it compute something else."""
        raise NotImplementedError

    def require_plain_embedding(self, model: Any) -> None:
        """Raises UnsupportedError if more than the tables' rows goes into the first block."""

    def settings(self, model: Any) -> object:
        """Of the stack's own attributes, those that a binding depends on."""
        return None

    def verify(self, model: Any, forward: Forward) -> None:
        """Raises UnsupportedError if code that is not transformers' turns out to compute something else."""

    def is_supported(self) -> bool:
        return self.since <= versions.TRANSFORMERS

    def describe(self, model: Any) -> StackDescription:
        """Raises UnsupportedError unless the blocks compute what stock ones do."""
        blocks = parts.require_class(getattr(model, self.row.blocks), nn.ModuleList)
        final_norm = getattr(model, self.row.final_norm)
        described = [self._block(block, index, model.config) for index, block in enumerate(blocks)]
        description = StackDescription(described, None if type(final_norm) is nn.Identity else self._norm(final_norm))
        parts.require_one_stack(described, (*blocks.modules(), final_norm))
        return description

    def _block(self, block: Any, index: int, config: Any) -> BlockDescription:
        row, classes = self.row, self.classes
        attention = getattr(classes.require(block, self.block_class), row.attention)
        parts.require_stock_attention(classes.require(attention, *parts.ATTENTION_CLASSES), index, config)
        mlp = classes.require(getattr(block, row.mlp), "MLP")
        scale, window = self.scale_and_window(block, index, config)
        qkv = self._projections(attention, *row.qkv)
        size = attention.head_dim
        heads = [each.weight.shape[int(each.transposed)] // size for each in qkv]
        return BlockDescription(
            attention_norm=self._norm(getattr(block, row.attention_norm)),
            qkv=qkv,
            output=self._projections(attention, row.output)[0],
            heads=Heads(heads[0], heads[1], size)
            if len(qkv) > 1
            else Heads(attention.num_heads, attention.num_heads, size),
            scale=scale,
            mlp_norm=self._norm(getattr(block, row.mlp_norm)),
            up=self._projections(mlp, *row.up),
            down=self._projections(mlp, row.down)[0],
            activation=parts.activation(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.act),
            head_norms=tuple(self._norm(getattr(attention, name)) for name in row.head_norms),
            window=window,
        )

    def _norm(self, part: Any) -> Norm:
        if self.row.norm == "layer":
            return parts.layer_norm(part)
        weight = parts.parameter(self.classes.require(part, "RMSNorm"), "weight")
        return Norm(weight, None, float(part.variance_epsilon if hasattr(part, "variance_epsilon") else part.eps))

    def _projections(self, owner: nn.Module, *names: str) -> tuple[Projection, ...]:
        kind, transposed = self._projection_class, self.row.transposed
        return tuple(parts.projection(getattr(owner, name), kind, transposed=transposed) for name in names)

    def projections(self, model: Any) -> list[nn.Module]:
        """The stock Linear or Conv1D modules of the blocks."""
        return [part for part in getattr(model, self.row.blocks).modules() if type(part) is self._projection_class]

    def tables(self, model: Any) -> list[Any]:
        """The embedding of tokens, and that of positions if there is one."""
        return [getattr(model, name, None) for name in (self.row.token_table, self.row.position_table) if name]
