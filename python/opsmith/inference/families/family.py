"""Binds a model's parts to the op. It finds them by its family's row, as `LLM` finds a checkpoint's tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from opsmith.architectures import row_of
from opsmith.inference import masks, native, versions
from opsmith.inference.description import Ends, Norm, Projection, UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.families.call import Call, Dialect
from opsmith.inference.families.embedding import LearnedCall, RotaryCall
from opsmith.inference.families.experts import bind_experts
from opsmith.inference.matrix import bind_matrices, bind_norm
from opsmith.inference.rope import ModuleRope
from opsmith.inference.stack import Block, Heads, Stack
from opsmith.quant.stored.weight import StoredWeight

# Runs a call of a stack on the kernels.
Forward = Callable[[Stack, Call], Any]


def _factor(factor: dict[str, Any] | None, holder: Any) -> float:
    """A row's factor. A module keeps it under the config's name for it."""
    return 1.0 if factor is None else float(getattr(holder, factor["key"]) ** factor["power"])


class Family:
    """`model` is always the stack of blocks. Its methods raise UnsupportedError unless it computes what stock does."""

    def __init__(self, stack_class: Any) -> None:
        self.row, self.stack_class = row_of(stack_class), stack_class
        # The oldest transformers whose code the kernels stand in for.
        self.since = (4, 39) if self.row.position_table else (4, 46)
        self.package: str | None = None  # whose code counts as shipped, beside transformers'
        self._projection_class = Conv1D if self.row.transposed else nn.Linear

    @property
    def is_supported(self) -> bool:
        return self.since <= versions.TRANSFORMERS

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

    def bind(self, model: Any, only: int | None = None) -> Stack:
        """The whole stack, or `only` one block, for calibration."""
        row, config = self.row, model.config
        modules = parts.require_class(getattr(model, row.blocks), nn.ModuleList)
        for block in modules:
            self.require(block, "Block" if row.position_table else "DecoderLayer")
        if not row.position_table and len(modules) > config.num_hidden_layers:
            raise UnsupportedError("it has more blocks than its config's num_hidden_layers")
        chosen = dict(enumerate(modules)) if only is None else {only: modules[only]}
        final_norm = getattr(model, row.final_norm)
        held = [x for part in (*chosen.values(), final_norm) for _, x in part.named_parameters(remove_duplicate=False)]
        if len({each.device for each in held}) != 1:
            raise UnsupportedError("its blocks are spread over several devices")
        # An expert's codes are moved next to those of its layer's others, so they can serve only one place.
        coded = [each.store for each in held if isinstance(each, StoredWeight) and each.store.is_quantized]
        if row.experts and len(set(coded)) < len(coded):
            raise UnsupportedError("its blocks hold a quantized matrix twice")

        windows = {index: self._window(block, index, config) for index, block in chosen.items()}
        ropes = [] if row.position_table else self._ropes(model, set(windows.values()))
        try:
            blocks = [self._block(chosen[index], index, config, window, ropes) for index, window in windows.items()]
        except ValueError as refusal:
            raise UnsupportedError(f"the op does not take its parts: {refusal}") from None
        residual = {_factor(row.residual_scale, block) for block in chosen.values()}
        if len({block.heads for block in blocks}) != 1 or len(residual) != 1:
            raise UnsupportedError("its blocks do not all have the same heads and multipliers")
        inputs = 1 if only else _factor(row.embedding_scale, model)
        norm = None if only is not None or type(final_norm) is nn.Identity else self._norm(final_norm)
        stack = Stack(blocks, norm, ropes, (inputs, residual.pop()))
        if not self.dialect.follows_windows:
            stack.most_positions = getattr(config, "sliding_window", None) or stack.most_positions
        if row.post_norms and stack.dtype == torch.float16:
            stack.states_dtype = torch.float32
        return stack

    def _ropes(self, model: Any, windows: set[int]) -> list[ModuleRope]:
        attentions = [self._attention(block) for block in getattr(model, self.row.blocks)]

        def rope(name: str = "rotary_emb", layer_kind: str | None = None) -> ModuleRope:
            holders = [model] if hasattr(model, name) else attentions
            modules = [self.require(getattr(each, name), "RotaryEmbedding") for each in holders]
            return ModuleRope(modules, attentions[0].head_dim, partial=self.row.partial_rope, layer_kind=layer_kind)

        if not self.row.local_rope:
            return [rope()]
        if not self.dialect.follows_windows:
            raise UnsupportedError("its two kinds of layers need transformers 4.53")
        # Before transformers 5, the layers with a window have a module of their own.
        if hasattr(model, "rotary_emb_local"):
            return [rope("rotary_emb_local" if window else "rotary_emb") for window in sorted(windows)]
        return [rope(layer_kind=masks.kind_of_layer(window)) for window in sorted(windows)]

    def _attention(self, block: Any) -> Any:
        return self.require(getattr(block, self.row.attention), "Attention", "SdpaAttention", "FlashAttention2")

    def _block(self, block: Any, index: int, config: Any, window: int, ropes: Sequence[ModuleRope]) -> Block:
        row, op, attention = self.row, native.load_op(), self._attention(block)
        mlp = getattr(block, row.mlp if hasattr(block, row.mlp) or not row.experts else row.experts["old_mlp"])
        parts.require_stock_attention(attention, index, config)
        if row.local_rope and attention.is_sliding != bool(window):
            raise UnsupportedError(f"block {index} has the window of one kind of layer and the RoPE of another")
        parts.require_no_noise(block, attention, mlp)

        def norm(owner: nn.Module, name: str) -> Any:
            return bind_norm(self._norm(getattr(owner, name)))

        qkv, output = self._projections(attention, *row.qkv), self._projections(attention, row.output)
        queries = output[0].shape[1] // (size := attention.head_dim)
        heads = Heads(queries, (sum(each.shape[0] for each in qkv) // size - queries) // 2, size)
        attends = op.attention_of(
            *(norm(block, row.attention_norm), bind_matrices(qkv), *bind_matrices(output)),
            [norm(attention, name) for name in row.head_norms],
            *(heads.queries, heads.keys, parts.scale_of(attention, config), window),
        )
        if ropes and ropes[0].rotated != size:
            attends = op.partly_rotated(attends, ropes[0].rotated)
        mlp_norm, experts = norm(block, row.mlp_norm), None
        if row.experts and hasattr(mlp, row.experts["list"]):
            feeds, experts = bind_experts(self, self.require(mlp, "SparseMoeBlock"), mlp_norm, config)
            up, down = self._dense(getattr(mlp, row.experts["shared"])) if row.experts["shared"] else ([], [])
            if up:
                gate = bind_matrices(self._projections(mlp, row.experts["shared_gate"]))
                feeds = op.with_shared_expert(feeds, bind_matrices(up), *bind_matrices(down), *gate)
        else:
            up, down = self._dense(mlp)
            ups, half = bind_matrices(up), up[0].shape[0] // 2
            ups = [op.rows_of(*ups, first, half) for first in (0, half)] if row.fuses_gate else ups
            feeds = op.mlp_of(mlp_norm, ups, *bind_matrices(down), parts.activation(mlp))
        if row.post_norms:
            attends = op.normed_attention(attends, norm(block, row.post_norms[0]))
            feeds = op.normed_mlp(feeds, norm(block, row.post_norms[1]))
        return Block(attends, feeds, heads, window, (qkv, output, up, down), experts)

    def _dense(self, mlp: Any) -> tuple[list[Projection], list[Projection]]:
        return self._projections(self.require(mlp, "MLP"), *self.row.up), self._projections(mlp, self.row.down)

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
        epsilon = part.variance_epsilon if hasattr(part, "variance_epsilon") else part.eps
        return Norm(weight, None, float(epsilon), adds_one=self.row.norm_offset == 1)

    def _projections(self, owner: nn.Module, *names: str) -> list[Projection]:
        return [parts.projection(getattr(owner, name), self._projection_class) for name in names]

    def matrices_in(self, part: nn.Module, name: str) -> list[str] | None:
        """The parameters that `weights=` stores, if `part` is a stock holder of matrices. A router keeps its own."""
        names = self.row.experts
        if type(part) is self._projection_class:
            return [] if names and name in (names["router"], names["shared_gate"]) else ["weight"]
        return [names["stacked_up"], names["stacked_down"]] if names and self.is_stock(type(part), "Experts") else None

    def ends(self, model: Any, head: Projection | None, config: Any) -> Ends:
        """Without a `head`, the table of tokens is one. `config` is that of the model around the stack."""
        row = self.row
        modules: list[Any] = [getattr(model, name, None) for name in (row.token_table, row.position_table) if name]
        tokens, *positions = modules
        kind = type(self.require(tokens, "TextScaledWordEmbedding")) if row.table_scale else nn.Embedding
        tables = [parts.table(tokens, kind), *map(parts.table, positions)]
        scales = (float(tokens.embed_scale if row.table_scale else 1), _factor(row.logit_scale, config))
        return Ends(tables, None, head or tables[0], *scales, row.logit_cap and getattr(config, row.logit_cap["key"]))
