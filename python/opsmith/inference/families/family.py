"""Binds a model's parts to the op. It finds them by its family's row, as `LLM` finds a checkpoint's tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from opsmith.architectures import row_of
from opsmith.inference import native, versions
from opsmith.inference.description import Norm, Projection, UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.families.call import Call, Dialect
from opsmith.inference.families.embedding import LearnedCall, RotaryCall
from opsmith.inference.matrix import bind_matrices, bind_norm
from opsmith.inference.rope import ModuleRope
from opsmith.inference.stack import Block, Heads, Stack

# Runs a call of a stack on the kernels.
Forward = Callable[[Stack, Call], Any]


class Family:
    """`model` is always the stack of blocks. Its methods raise UnsupportedError unless it computes what stock does."""

    def __init__(self, stack_class: Any) -> None:
        self.row, self.stack_class = row_of(stack_class), stack_class
        # The oldest transformers whose code the kernels stand in for.
        self.since = (4, 39) if self.row.position_table else (4, 46)
        self.is_supported = self.since <= versions.TRANSFORMERS
        self.package: str | None = None  # whose code counts as shipped, beside transformers'
        self._projection_class = Conv1D if self.row.transposed else nn.Linear

    @functools.cached_property
    def dialect(self) -> Dialect:
        """Ask only while the class's `forward` is the shipped one."""
        return Dialect(self.stack_class, self.row)

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return (LearnedCall if self.row.position_table else RotaryCall)(model, self.dialect, args, kwargs)

    def verify(self, model: Any, forward: Forward) -> None:
        """For code that is not transformers'."""

    def is_own(self, part: Any) -> bool:
        """Whether it is no adapter or wrapper that another library put there."""
        return type(part).__module__.partition(".")[0] in ("transformers", self.package)

    def is_stock(self, kind: type, *names: str) -> bool:
        """It goes by the class's own name, since some libraries bind transformers' names to their classes."""
        name = kind.__name__.removeprefix(self.row.class_prefix)
        return kind.__module__ == self.stack_class.__module__ and name in names

    def require(self, part: Any, *names: str) -> Any:
        if not self.is_stock(type(part), *names):
            raise UnsupportedError(f"a {self.row.class_prefix}{names[0]} was replaced by a {type(part).__name__}")
        return part

    def bind(self, model: Any) -> Stack:
        modules = parts.require_class(getattr(model, self.row.blocks), nn.ModuleList)
        final_norm = getattr(model, self.row.final_norm)
        if len({each.device for each in (*modules.parameters(), *final_norm.parameters())}) != 1:
            raise UnsupportedError("its blocks are spread over several devices")
        blocks = [self.block(model, index) for index in range(len(modules))]
        if len({block.heads for block in blocks}) != 1:
            raise UnsupportedError("its blocks do not all have the same heads")
        norm = None if type(final_norm) is nn.Identity else self._norm(final_norm)
        if self.row.position_table:
            return Stack(blocks, norm)
        if len(blocks) > model.config.num_hidden_layers:
            raise UnsupportedError("it has more blocks than its config's num_hidden_layers")
        most_positions = None if self.dialect.follows_windows else getattr(model.config, "sliding_window", None)
        return Stack(blocks, norm, self._rope(model, blocks[0].heads.size), most_positions)

    def _rope(self, model: Any, head_size: int) -> ModuleRope:
        attentions = [getattr(block, self.row.attention) for block in getattr(model, self.row.blocks)]
        holders = [model] if hasattr(model, "rotary_emb") else attentions
        return ModuleRope([self.require(each.rotary_emb, "RotaryEmbedding") for each in holders], head_size)

    def block(self, model: Any, index: int) -> Block:
        row, op, config = self.row, native.load_op(), model.config
        block = self.require(getattr(model, row.blocks)[index], "Block" if row.position_table else "DecoderLayer")
        attention = self.require(getattr(block, row.attention), "Attention", "SdpaAttention", "FlashAttention2")
        mlp = self.require(getattr(block, row.mlp), "MLP")
        parts.require_stock_attention(attention, index, config)
        parts.require_no_noise(block, attention, mlp)
        qkv, output = self._projections(attention, *row.qkv), self._projections(attention, row.output)
        up, down = self._projections(mlp, *row.up), self._projections(mlp, row.down)
        size, window = attention.head_dim, self._window(block, index, config)
        queries = output[0].shape[1] // size
        heads = Heads(queries, (sum(each.shape[0] for each in qkv) // size - queries) // 2, size)

        def norm(owner: nn.Module, name: str) -> Any:
            return bind_norm(self._norm(getattr(owner, name)))

        attends = op.attention_of(
            *(norm(block, row.attention_norm), bind_matrices(qkv), *bind_matrices(output)),
            [norm(attention, name) for name in row.head_norms],
            *(heads.queries, heads.keys, parts.scale_of(attention, config), window),
        )
        feeds = op.mlp_of(norm(block, row.mlp_norm), bind_matrices(up), *bind_matrices(down), parts.activation(mlp))
        return Block(attends, feeds, heads, window, (qkv, output, up, down))

    def _window(self, block: Any, index: int, config: Any) -> int:
        window: int | None = getattr(config, "sliding_window", None)
        if window is None or not self.dialect.follows_windows:
            return 0
        if self.row.windows == "none":
            if versions.CACHES_SLIDE or self.row.like:
                raise UnsupportedError("its config has a sliding_window, which its cache applies but no mask")
            return 0
        if self.row.windows == "by_layer":
            kind = getattr(block, "attention_type", None) or config.layer_types[index]
            if kind == "full_attention":
                return 0
            if kind != "sliding_attention":
                raise UnsupportedError(f"there is no kernel for its {kind} layers")
        if window < 1:
            raise UnsupportedError(f"its sliding_window is {window}")
        return window

    def _norm(self, part: Any) -> Norm:
        if self.row.norm == "layer":
            return parts.layer_norm(part)
        weight = parts.parameter(self.require(part, "RMSNorm"), "weight")
        return Norm(weight, None, float(part.variance_epsilon if hasattr(part, "variance_epsilon") else part.eps))

    def _projections(self, owner: nn.Module, *names: str) -> list[Projection]:
        return [parts.projection(getattr(owner, name), self._projection_class) for name in names]

    def projections(self, model: Any) -> list[nn.Module]:
        """The stock Linear or Conv1D modules of the blocks."""
        return [part for part in getattr(model, self.row.blocks).modules() if type(part) is self._projection_class]

    def tables(self, model: Any) -> list[Any]:
        """The embedding of tokens, and that of positions if there is one."""
        return [getattr(model, name, None) for name in (self.row.token_table, self.row.position_table) if name]
