"""One call of `GPT2Model.forward`: its arguments in each version of transformers, its embeddings and its result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from opsmith.inference import masks, native, versions
from opsmith.inference.family import UnsupportedError
from opsmith.inference.override import is_hooked

_PARAMETERS = list(versions.FORWARD_SIGNATURE.parameters.values())[1:]
_POSITIONAL = tuple(each.name for each in _PARAMETERS if each.kind is each.POSITIONAL_OR_KEYWORD)
_TAKES_ANY_KEYWORD = len(_POSITIONAL) < len(_PARAMETERS)


def check_indices(table: Any, indices: Tensor, what: str) -> None:
    """On a GPU, an embedding's own check would leave the device unusable."""
    if not isinstance(table, nn.Embedding) or indices.numel() == 0 or not native.may_synchronize(indices):
        return
    lowest, highest = torch.stack(torch.aminmax(indices)).tolist()
    if lowest < 0 or highest >= table.num_embeddings:
        found = lowest if lowest < 0 else highest
        raise ValueError(f"the input holds {what} {found}, but the model has only 0 to {table.num_embeddings - 1}")


def too_long(length: int, limit: int, holder: str = "model") -> ValueError:
    return ValueError(f"the sequence is too long: it needs {length} positions, but the {holder} has {limit}")


class Call:
    """Raises UnsupportedError where the arguments call for the stock code."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = dict(zip(_POSITIONAL, args, strict=False))
        unknown = () if _TAKES_ANY_KEYWORD else kwargs.keys() - _POSITIONAL
        if len(args) > len(_POSITIONAL) or unknown or not given.keys().isdisjoint(kwargs):
            versions.FORWARD_SIGNATURE.bind(model, *args, **kwargs)
        self._model = model
        self._config = model.config
        self._given = given = given | kwargs
        if self._option("output_attentions"):
            raise UnsupportedError("attention outputs were asked for")
        if given.get("encoder_hidden_states") is not None:
            raise UnsupportedError("it uses cross-attention")

        self.cache = given.get(versions.CACHE_NAME)
        if self.cache is None:
            self.cache = given.get("past_key_values")
        self.use_cache = bool(self._option("use_cache"))
        # True, or from transformers 5 on the indices of the states to keep.
        self._hidden_states = self._option("output_hidden_states")
        self.wants_hidden_states = bool(self._hidden_states)

        self._ids: Any = given.get("input_ids")
        self._embeds: Any = given.get("inputs_embeds")
        if (self._ids is None) == (self._embeds is None):
            raise ValueError("give either input_ids or inputs_embeds, and not both")
        self._shape = given["inputs_embeds"].shape[:-1] if self._ids is None else self._ids.shape
        if not self._shape or 0 in self._shape:
            raise ValueError(f"the input must hold at least one token, but has shape {tuple(self._shape)}")
        self.queries: int = self._shape[-1]
        self.sequences: int = self._shape.numel() // self.queries

    def _option(self, name: str) -> Any:
        value = self._given.get(name)
        return getattr(self._config, name, None) if value is None else value

    def needs_real_gradients(self) -> bool:
        """Whether autograd is following something that a recomputation from the token embeddings would miss."""
        mask = self._given.get("attention_mask")
        return (
            (self._embeds is not None and self._embeds.is_leaf and self._embeds.requires_grad)
            or (mask is not None and mask.requires_grad)
            or any(isinstance(part, nn.Module) and is_hooked(part) for part in (self._model.wpe, self._model.drop))
        )

    def foreign_length(self, cache: Any) -> int:
        """Where the new tokens go in a cache that manages its own memory."""
        places = self._given.get("cache_position") if versions.TAKES_CACHE_POSITION else None
        length = int(cache.get_seq_length() if places is None else places[0])
        limit = cache.get_max_length() if hasattr(cache, "get_max_length") else cache.get_max_cache_shape()
        if limit is not None and 0 < limit < length + self.queries:
            raise too_long(length + self.queries, limit, "cache")
        return length

    def token_embeddings(self, past: int) -> Any:
        if self._ids is None:
            return self._embeds
        # Checking stalls the GPU, and a single token after others is one that the model chose.
        if past == 0 or self.queries > 1:
            check_indices(self._model.wte, self._ids, "token")
        return self._model.wte(self._ids)

    def with_positions(self, tokens: Tensor, past: int) -> Tensor:
        """The first block's input, [sequences, queries, width]."""
        model, given = self._model, self._given
        table = model.wpe
        positions = given.get("position_ids")
        if positions is None and versions.TAKES_CACHE_POSITION:
            positions = given.get("cache_position")
        total = past + self.queries
        if isinstance(table, nn.Embedding) and total > table.num_embeddings:
            # Padding can make a sequence longer than its positions.
            needed = total if positions is None else int(positions.max()) + 1
            if needed > table.num_embeddings:
                raise too_long(needed, table.num_embeddings)
        if positions is None:
            positions = torch.arange(past, total, device=tokens.device)
        elif past == 0 or self.queries > 1:
            check_indices(table, positions, "position")
        if positions.dim() != 2:
            positions = positions.reshape(-1, positions.shape[-1])
        if tokens.dim() != 3:
            tokens = tokens.reshape(self.sequences, self.queries, -1)
        x = tokens + table(positions)
        if (token_types := given.get("token_type_ids")) is not None:
            if past == 0 or self.queries > 1:
                check_indices(model.wte, token_types, "token type")
            x = x + model.wte(token_types.reshape(-1, self.queries))
        dropped: Tensor = model.drop(x)
        return dropped

    def mask(self, past: int, device: torch.device) -> Tensor | None:
        keys = past + self.queries
        mask = masks.checked(self._given.get("attention_mask"), self.sequences, keys, device)
        if versions.HONOURS_IS_CAUSAL and self._option("is_causal") is False:
            return masks.bidirectional(mask, keys, device)
        positions = self._given.get("position_ids")
        cacheless = self.cache is None and not self.use_cache
        if versions.SPLITS_PACKED_SEQUENCES and cacheless and mask is None and positions is not None:
            return masks.of_packed_sequences(positions.reshape(-1, self.queries))
        return mask

    def head_weights(self, layers: int, device: torch.device) -> Tensor | None:
        weights: Tensor | None = self._given.get("head_mask") if versions.TAKES_HEAD_MASK else None
        if weights is None:
            return None
        if weights.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError("its head_mask needs gradients, as in training")
        return weights.to(device).expand(layers, -1)

    def stock_arguments(self, tokens: Tensor) -> dict[str, Any]:
        """The same call without a cache, for the stock code to repeat from the token embeddings on."""
        dropped = ("input_ids", "past_key_values", "cache")
        return {name: value for name, value in self._given.items() if name not in dropped} | {
            "inputs_embeds": tokens.reshape(self.sequences, self.queries, -1),
            "use_cache": self.use_cache or self.cache is not None,
            "output_hidden_states": self.wants_hidden_states,
            "return_dict": True,
        }

    def output(self, states: Sequence[Tensor], cache: Any) -> Any:
        """`states` is each block's input, if they were asked for, and then the result."""
        last = states[-1] if len(self._shape) == 2 else states[-1].view(-1, *self._shape[1:], states[-1].shape[-1])
        hidden_states: tuple[Any, ...] | None = (*states[:-1], last) if self.wants_hidden_states else None
        if hidden_states is not None and isinstance(self._hidden_states, Sequence):
            kept = {index + len(states) * (index < 0) for index in self._hidden_states}
            hidden_states = tuple(state if index in kept else None for index, state in enumerate(hidden_states))
        # By position, as the cache's name varies.
        output = BaseModelOutputWithPastAndCrossAttentions(last, cache, hidden_states)
        return output.to_tuple() if self._option("return_dict") is False else output
