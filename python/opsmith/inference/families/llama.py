"""What transformers' code for the families with RoPE does beyond their rows."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPast

from opsmith.inference import versions
from opsmith.inference.description import StackDescription, UnsupportedError
from opsmith.inference.families.call import Call, Dialect
from opsmith.inference.families.family import Family
from opsmith.inference.families.llama_call import LlamaCall
from opsmith.inference.families.rope import ModuleRope

# Before, a Qwen's window came and went with the attention function and the call's length.
_QWEN_WINDOWS_SINCE = (4, 53)


class LlamaShaped(Family):
    since = (4, 46)
    block_class = "DecoderLayer"

    @property
    def _follows_windows(self) -> bool:
        return self.row.windows != "by_layer" or versions.TRANSFORMERS >= _QWEN_WINDOWS_SINCE

    @functools.cached_property
    def dialect(self) -> Dialect:
        return Dialect(
            self.stack_class.forward,
            BaseModelOutputWithPast,
            returns_tuples=versions.TRANSFORMERS < (4, 48),
            splits_packed_sequences=versions.masks_split_packed_sequences(),
            only_eager_gives_attentions=versions.TRANSFORMERS >= (4, 54),
            returns_unasked_cache=self.row.model_type == "llama" and versions.TRANSFORMERS >= (4, 54),
            takes_masks_by_layer_type=self.row.windows == "by_layer" and self._follows_windows,
        )

    def describe(self, model: Any) -> StackDescription:
        description, config = super().describe(model), model.config
        if len(description.blocks) > config.num_hidden_layers:
            raise UnsupportedError("it has more blocks than its config's num_hidden_layers")
        holders = [model] if hasattr(model, "rotary_emb") else self._attentions(model)
        modules = [self.classes.require(each.rotary_emb, "RotaryEmbedding") for each in holders]
        rope = ModuleRope(modules, description.blocks[0].heads.size)
        most_positions = None if self._follows_windows else getattr(config, "sliding_window", None)
        return replace(description, rope=rope, most_positions=most_positions)

    def _attentions(self, model: Any) -> list[Any]:
        return [getattr(block, self.row.attention) for block in getattr(model, self.row.blocks)]

    def scale_and_window(self, block: Any, index: int, config: Any) -> tuple[float, int]:
        attention = getattr(block, self.row.attention)
        if attention.training and getattr(attention, "attention_dropout", 0) > 0:
            raise UnsupportedError("it is in training mode")
        return float(getattr(attention, "scaling", attention.head_dim**-0.5)), self._window(block, index, config)

    def _window(self, block: Any, index: int, config: Any) -> int:
        window: int | None = getattr(config, "sliding_window", None)
        if window is None or not self._follows_windows:
            return 0
        if self.row.windows == "none":
            if versions.CACHES_SLIDE or self.row.like:
                raise UnsupportedError("its config has a sliding_window, which a Llama's cache applies but no mask")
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

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return LlamaCall(model, getattr(model, self.row.token_table, None), self.dialect, args, kwargs)
