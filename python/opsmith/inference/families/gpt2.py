"""The GPT-2 family: where a `GPT2Model` keeps its parts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.pytorch_utils import Conv1D

from opsmith.inference import versions
from opsmith.inference.description import BlockDescription, Heads, Norm, Projection, StackDescription, UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.families.call import Call, Dialect
from opsmith.inference.families.gpt2_call import Gpt2Call


def _norm(part: Any) -> Norm:
    parts.require_class(part, nn.LayerNorm)
    return Norm(parts.parameter(part, "weight"), parts.parameter(part, "bias"), part.eps)


def _projection(part: Any) -> Projection:
    return parts.projection(part, Conv1D, transposed=True)


def _scale(attention: Any, config: Any) -> float:
    if hasattr(attention, "scaling"):
        return float(attention.scaling)
    # The versions without that attribute apply the two scaling options in eager attention only.
    if parts.implementation_of(config) != "eager":
        return float(attention.head_dim**-0.5)
    scale: float = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
    return scale / (attention.layer_idx + 1) if attention.scale_attn_by_inverse_layer_idx else scale


def _require_no_dropout(*dropouts: Any) -> None:
    for part in dropouts:
        if type(part) is not nn.Identity and parts.require_class(part, nn.Dropout).training and part.p > 0:
            raise UnsupportedError("it is in training mode")


def _require_causal_buffer(attention: Any, config: Any) -> None:
    """Where there is one, eager attention takes its mask from it."""
    mask = attention._buffers.get("bias")
    is_read = mask is not None and parts.implementation_of(config) == "eager" and not mask.is_meta
    if is_read and not torch.equal(mask, torch.ones_like(mask).tril()):
        raise UnsupportedError("the causal mask that a block holds was changed")


class Gpt2:
    since = (4, 39)

    def __init__(self, stack_class: Any) -> None:
        self._classes = parts.StockClasses(stack_class)
        self.stack_class, self.generator_class = stack_class, self._classes.named("LMHeadModel")

    def is_supported(self) -> bool:
        return self.since <= versions.TRANSFORMERS

    @functools.cached_property
    def dialect(self) -> Dialect:
        return Dialect(
            self.stack_class.forward,
            BaseModelOutputWithPastAndCrossAttentions,
            returns_tuples=versions.TRANSFORMERS < (4, 56),
            splits_packed_sequences=versions.TRANSFORMERS >= (4, 54),
            only_eager_gives_attentions=versions.TRANSFORMERS >= (4, 57),
        )

    def describe(self, model: Any) -> StackDescription:
        blocks = parts.require_class(model.h, nn.ModuleList)
        description = StackDescription(
            [self._block(block, layer, model.config) for layer, block in enumerate(blocks)], _norm(model.ln_f)
        )
        parts.require_one_stack(description.blocks, (*blocks.modules(), model.ln_f))
        return description

    def _block(self, block: Any, layer: int, config: Any) -> BlockDescription:
        attention = self._classes.require(self._classes.require(block, "Block").attn, *parts.ATTENTION_CLASSES)
        parts.require_stock_attention(attention, layer, config)
        _require_causal_buffer(attention, config)
        mlp = self._classes.require(block.mlp, "MLP")
        _require_no_dropout(attention.attn_dropout, attention.resid_dropout, mlp.dropout)
        return BlockDescription(
            attention_norm=_norm(block.ln_1),
            qkv=(_projection(attention.c_attn),),
            output=_projection(attention.c_proj),
            heads=Heads(attention.num_heads, attention.num_heads, attention.head_dim),
            scale=_scale(attention, config),
            mlp_norm=_norm(block.ln_2),
            up=(_projection(mlp.c_fc),),
            down=_projection(mlp.c_proj),
            activation=parts.activation(mlp.act),
        )

    def projections(self, model: Any) -> list[nn.Module]:
        return [part for part in model.h.modules() if type(part) is Conv1D]

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Gpt2Call(model, getattr(model, "wte", None), self.dialect, args, kwargs)

    def tables(self, model: Any) -> tuple[Any, ...]:
        return model.wte, model.wpe

    def embed(self, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
        x: Tensor = model.drop(parts.look_up(model.wte, ids) + parts.look_up(model.wpe, positions))
        return x
