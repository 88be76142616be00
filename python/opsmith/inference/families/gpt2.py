"""What transformers' code for GPT-2 does beyond its family's row."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from opsmith.inference import versions
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.families.call import Call, Dialect
from opsmith.inference.families.family import Family
from opsmith.inference.families.gpt2_call import Gpt2Call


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


class Gpt2(Family):
    since = (4, 39)
    block_class = "Block"

    @functools.cached_property
    def dialect(self) -> Dialect:
        return Dialect(
            self.stack_class.forward,
            BaseModelOutputWithPastAndCrossAttentions,
            returns_tuples=versions.TRANSFORMERS < (4, 56),
            splits_packed_sequences=versions.TRANSFORMERS >= (4, 54),
            only_eager_gives_attentions=versions.TRANSFORMERS >= (4, 57),
        )

    def scale_and_window(self, block: Any, index: int, config: Any) -> tuple[float, int]:
        attention, mlp = getattr(block, self.row.attention), getattr(block, self.row.mlp)
        _require_causal_buffer(attention, config)
        _require_no_dropout(attention.attn_dropout, attention.resid_dropout, mlp.dropout)
        return _scale(attention, config), 0

    def require_plain_embedding(self, model: Any) -> None:
        _require_no_dropout(model.drop)

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Gpt2Call(model, getattr(model, self.row.token_table, None), self.dialect, args, kwargs)
