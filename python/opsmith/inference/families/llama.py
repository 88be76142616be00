"""The Llama-shaped families: Llama, Mistral, Qwen2 and Qwen3. They name their parts alike."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from opsmith.inference import versions
from opsmith.inference.description import BlockDescription, Heads, Norm, Projection, StackDescription, UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.families.call import Call, Dialect
from opsmith.inference.families.llama_call import LlamaCall
from opsmith.inference.families.rope import ModuleRope

# Before, a Qwen's window came and went with the attention function and the call's length.
_QWEN_WINDOWS_SINCE = (4, 53)


def _linear(part: Any) -> Projection:
    return parts.projection(part, nn.Linear, transposed=False)


class LlamaShaped:
    since = (4, 46)

    def __init__(self, stack_class: Any) -> None:
        self._classes = parts.StockClasses(stack_class)
        self._name = self._classes.prefix
        self._follows_windows = not self._name.startswith("Qwen") or versions.TRANSFORMERS >= _QWEN_WINDOWS_SINCE
        self.stack_class, self.generator_class = stack_class, self._classes.named("ForCausalLM")

    def is_supported(self) -> bool:
        return self.since <= versions.TRANSFORMERS

    @functools.cached_property
    def dialect(self) -> Dialect:
        return Dialect(
            self.stack_class.forward,
            BaseModelOutputWithPast,
            returns_tuples=versions.TRANSFORMERS < (4, 48),
            splits_packed_sequences=versions.masks_split_packed_sequences(),
            only_eager_gives_attentions=versions.TRANSFORMERS >= (4, 54),
            returns_unasked_cache=self._name == "Llama" and versions.TRANSFORMERS >= (4, 54),
            takes_masks_by_layer_type=self._name.startswith("Qwen") and self._follows_windows,
        )

    def describe(self, model: Any) -> StackDescription:
        config, layers = model.config, parts.require_class(model.layers, nn.ModuleList)
        if len(layers) > config.num_hidden_layers:
            raise UnsupportedError("it has more blocks than its config's num_hidden_layers")
        blocks = [self._block(block, index, config) for index, block in enumerate(layers)]
        final_norm = self._norm(model.norm)
        parts.require_one_stack(blocks, (*layers.modules(), model.norm))
        ropes = [model.rotary_emb] if hasattr(model, "rotary_emb") else [each.self_attn.rotary_emb for each in layers]
        return StackDescription(
            blocks,
            final_norm,
            ModuleRope([self._classes.require(each, "RotaryEmbedding") for each in ropes], blocks[0].heads.size),
            most_positions=None if self._follows_windows else config.sliding_window,
        )

    def _block(self, block: Any, index: int, config: Any) -> BlockDescription:
        classes = self._classes
        attention = classes.require(classes.require(block, "DecoderLayer").self_attn, *parts.ATTENTION_CLASSES)
        parts.require_stock_attention(attention, index, config)
        if attention.training and getattr(attention, "attention_dropout", 0) > 0:
            raise UnsupportedError("it is in training mode")
        mlp = classes.require(block.mlp, "MLP")
        queries, keys, values = map(_linear, (attention.q_proj, attention.k_proj, attention.v_proj))
        size = attention.head_dim
        return BlockDescription(
            attention_norm=self._norm(block.input_layernorm),
            qkv=(queries, keys, values),
            output=_linear(attention.o_proj),
            heads=Heads(queries.weight.shape[0] // size, keys.weight.shape[0] // size, size),
            scale=float(getattr(attention, "scaling", size**-0.5)),
            mlp_norm=self._norm(block.post_attention_layernorm),
            up=(_linear(mlp.gate_proj), _linear(mlp.up_proj)),
            down=_linear(mlp.down_proj),
            activation=parts.activation(mlp.act_fn),
            head_norms=(self._norm(attention.q_norm), self._norm(attention.k_norm)) if self._name == "Qwen3" else (),
            window=self._window(block, index, config),
        )

    def _norm(self, part: Any) -> Norm:
        return Norm(parts.parameter(self._classes.require(part, "RMSNorm"), "weight"), None, part.variance_epsilon)

    def _window(self, block: Any, index: int, config: Any) -> int:
        window: int | None = getattr(config, "sliding_window", None)
        if window is None or not self._follows_windows:
            return 0
        if self._name == "Llama":
            if versions.CACHES_SLIDE:
                raise UnsupportedError("its config has a sliding_window, which a Llama's cache applies but no mask")
            return 0
        if self._name != "Mistral":
            kind = getattr(block, "attention_type", None) or config.layer_types[index]
            if kind == "full_attention":
                return 0
            if kind != "sliding_attention":
                raise UnsupportedError(f"there is no kernel for its {kind} layers")
        if window < 1:
            raise UnsupportedError(f"its sliding_window is {window}")
        return window

    def projections(self, model: Any) -> list[nn.Module]:
        return [part for part in model.layers.modules() if type(part) is nn.Linear]

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return LlamaCall(model, model.embed_tokens, self.dialect, args, kwargs)

    def tables(self, model: Any) -> tuple[Any, ...]:
        return (model.embed_tokens,)

    def embed(self, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
        return parts.look_up(model.embed_tokens, ids)
