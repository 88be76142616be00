"""One call of a stack's `forward`: its arguments in each version of transformers, its embeddings and its result."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import masks, native, parts, versions
from opsmith.inference.family import UnsupportedError
from opsmith.inference.foreign_cache import ForeignCache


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


class Dialect:
    """What a family's `forward` takes and returns in this version of transformers."""

    def __init__(
        self,
        forward: Callable[..., Any],
        output_class: Callable[..., Any],
        *,
        returns_tuples: bool,
        splits_packed_sequences: bool,
        returns_unasked_cache: bool = False,
    ) -> None:
        self.signature = inspect.signature(forward)
        parameters = list(self.signature.parameters.values())[1:]
        self.positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        self.takes_any_keyword = len(self.positional) < len(parameters)
        self.cache_name = "cache" if "cache" in self.positional else "past_key_values"
        self.takes_cache_position = "cache_position" in self.positional
        self.takes_head_mask = "head_mask" in self.positional
        self.output_class = output_class
        # Unless it was given a Cache object.
        self.returns_tuples = returns_tuples
        # With neither mask nor cache, a break in position_ids starts another sequence.
        self.splits_packed_sequences = splits_packed_sequences
        # A cache that was passed comes back although use_cache is off.
        self.returns_unasked_cache = returns_unasked_cache


class Call:
    """Raises UnsupportedError where the arguments call for the stock code."""

    def __init__(self, model: Any, table: Any, dialect: Dialect, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = dict(zip(dialect.positional, args, strict=False))
        unknown = () if dialect.takes_any_keyword else kwargs.keys() - dialect.positional
        if len(args) > len(dialect.positional) or unknown or not given.keys().isdisjoint(kwargs):
            dialect.signature.bind(model, *args, **kwargs)
        self._model, self._table, self._dialect = model, table, dialect
        self._config = model.config
        self._given = given = given | kwargs
        if self._option("output_attentions"):
            raise UnsupportedError("attention outputs were asked for")
        if given.get("encoder_hidden_states") is not None:
            raise UnsupportedError("it uses cross-attention")
        if given.get("cu_seq_lens_q") is not None:
            raise UnsupportedError("its sequences are packed for flash or paged attention")

        self.cache = given.get(dialect.cache_name)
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

    def _places(self) -> Tensor | None:
        return self._given.get("cache_position") if self._dialect.takes_cache_position else None

    def _positions(self) -> Tensor | None:
        positions: Tensor | None = self._given.get("position_ids")
        return self._places() if positions is None else positions

    def needs_real_gradients(self) -> bool:
        """Whether autograd is following something that a recomputation from the token embeddings would miss."""
        mask = self._given.get("attention_mask")
        every_mask = mask.values() if isinstance(mask, dict) else [mask]
        learns_embeds = self._embeds is not None and self._embeds.is_leaf and self._embeds.requires_grad
        return learns_embeds or any(getattr(each, "requires_grad", False) for each in every_mask)

    def foreign(self, cache: Any) -> ForeignCache:
        """For a cache that manages its own memory."""
        foreign = ForeignCache(cache, self._places(), wants_places=self._dialect.takes_cache_position)
        if foreign.limit is not None and foreign.limit < foreign.length + self.queries:
            raise too_long(foreign.length + self.queries, foreign.limit, "cache")
        return foreign

    def token_embeddings(self, past: int) -> Any:
        if self._ids is None:
            return self._embeds
        # Checking stalls the GPU, and a single token after others is one that the model chose.
        if past == 0 or self.queries > 1:
            check_indices(self._table, self._ids, "token")
        return self._table(self._ids)

    def first_input(self, tokens: Tensor, past: int) -> tuple[Tensor, Tensor | None]:
        """The first block's input, [sequences, queries, width], and any positions that the blocks are to apply."""
        raise NotImplementedError

    def masks(self, past: int, windows: Sequence[int], device: torch.device, *, sliding_cache: bool) -> masks.Masks:
        """`windows` has each block's. Under a `sliding_cache`, a 4-D mask covers only the keys that the cache holds."""
        keys = past + self.queries

        def checked(mask: Any) -> Tensor | None:
            if not isinstance(mask, Tensor | None):
                raise UnsupportedError(f"its attention_mask is a {type(mask).__name__}")
            covered = mask.shape[-1] if sliding_cache and mask is not None and mask.dim() == 4 else keys
            return masks.checked(mask, self.sequences, covered, device)

        given = self._given.get("attention_mask")
        if isinstance(given, dict):
            return masks.by_window(windows, lambda window: checked(given[masks.kind_of_layer(window)]))
        mask = checked(given)
        if versions.HONOURS_IS_CAUSAL and self._option("is_causal") is False:
            if any(0 < window < keys for window in windows):
                raise UnsupportedError("its sliding windows look both ways")
            return masks.bidirectional(mask, keys, device)
        packed = None if mask is not None else self._packed_sequences()
        return mask if packed is None else masks.by_window(windows, lambda window: masks.within(packed, window))

    def _packed_sequences(self) -> Tensor | None:
        positions = self._given.get("position_ids")
        if positions is None or self.queries == 1:
            return None
        splits = self._dialect.splits_packed_sequences and self.cache is None and not self.use_cache
        if not splits and not parts.implementation_of(self._config).startswith("flash"):
            return None
        packed = masks.of_packed_sequences(positions.reshape(-1, self.queries))
        if packed is not None and not splits:
            raise UnsupportedError("its sequences are packed for flash or paged attention")
        return packed

    def head_weights(self, layers: int, device: torch.device) -> Tensor | None:
        weights: Tensor | None = self._given.get("head_mask") if self._dialect.takes_head_mask else None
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
        returns_cache = self.use_cache or self._dialect.returns_unasked_cache
        # By position, as the cache's name varies.
        output = self._dialect.output_class(last, cache if returns_cache else None, hidden_states)
        # Some versions mark a stack whose caller will make the tuple.
        as_tuple = self._option("return_dict") is False and getattr(self._model, "_is_top_level_module", True)
        return output.to_tuple() if as_tuple else output
