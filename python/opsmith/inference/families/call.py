"""One call of a stack's `forward`: its arguments in each version of transformers, its embeddings and its result."""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_outputs

from opsmith.inference import masks, native, versions
from opsmith.inference.caches.foreign import ForeignForm
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import parts

# The arguments that the kernels follow, or that no stock block reads. Any other that is not None needs the stock code.
_UNDERSTOOD = frozenset(
    {
        "attention_mask",
        "cache",
        "cache_position",
        "input_ids",
        "inputs_embeds",
        "is_causal",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "past_key_values",
        "position_ids",
        "return_dict",
        "token_type_ids",
        "use_cache",
    }
)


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

    def __init__(self, stack_class: Any, row: Any) -> None:
        self.row, self._forward = row, inspect.unwrap(stack_class.forward)
        self.signature = inspect.signature(stack_class.forward)
        parameters = list(self.signature.parameters.values())[1:]
        self.positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        self.takes_any_keyword = len(self.positional) < len(parameters)
        self.cache_name = "cache" if "cache" in self.positional else "past_key_values"
        self.takes_cache_position = "cache_position" in self.positional
        version, has_own_masks = versions.TRANSFORMERS, hasattr(stack_class, "_update_causal_mask")
        # Before the shared masks, a window of some layers came and went with the attention function and the length.
        self.follows_windows = row.windows != "by_layer" or (version >= (4, 53) and not has_own_masks)
        # Stacks differ in when they took up three conventions. Without a Cache object they returned tuples. With
        # neither mask nor cache, a break in position_ids starts another sequence. A call that asked for attention
        # outputs switched to eager attention.
        if row.position_table:
            self.output_class: Any = modeling_outputs.BaseModelOutputWithPastAndCrossAttentions
            self.returns_tuples = version < (4, 56)
            self.splits_packed_sequences = version >= (4, 54)
            switches_to_eager = version < (4, 57)
        else:
            self.output_class = getattr(modeling_outputs, f"{'Moe' if row.experts else 'Base'}ModelOutputWithPast")
            self.returns_tuples = version < (4, 48) or "return_legacy_cache" in self._forward.__code__.co_varnames
            shared_masks = None if has_own_masks else sys.modules.get("transformers.masking_utils")
            self.splits_packed_sequences = hasattr(shared_masks, "find_packed_sequence_indices")
            switches_to_eager = version < (4, 54) or "output_attentions" in self.positional
        self.only_eager_gives_attentions = not (switches_to_eager or row.like)

    @functools.cached_property
    def returns_unasked_cache(self) -> bool:
        """Whether a cache that was passed comes back without use_cache. That varies with the stack and the version."""
        try:
            return "if use_cache else None" not in inspect.getsource(self._forward)
        except OSError:
            raise UnsupportedError("it was given a cache without use_cache, and its source cannot be read") from None


class Call:
    """Raises UnsupportedError where the arguments call for the stock code."""

    def __init__(self, model: Any, dialect: Dialect, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = dict(zip(dialect.positional, args, strict=False))
        unknown = () if dialect.takes_any_keyword else kwargs.keys() - dialect.positional
        if len(args) > len(dialect.positional) or unknown or not given.keys().isdisjoint(kwargs):
            dialect.signature.bind(model, *args, **kwargs)
        self._model, self.config, self._dialect = model, model.config, dialect
        self._table: Any = getattr(model, dialect.row.token_table, None)
        self._given = given = {name: value for name, value in (given | kwargs).items() if value is not None}
        self._require_understood()
        self._attention = parts.implementation_of(self.config)
        self._wants_attentions = bool(self._option("output_attentions"))
        gives_none = dialect.only_eager_gives_attentions and self._attention.startswith(("sdpa", "flash"))
        if self._wants_attentions and not gives_none:
            raise UnsupportedError("attention outputs were asked for")
        if dialect.row.experts and self._option("output_router_logits"):
            raise UnsupportedError("router logits were asked for")

        self.cache = given.get(dialect.cache_name)
        if self.cache is None:
            self.cache = given.get("past_key_values")
        self.use_cache = bool(self._option("use_cache"))
        self._returns_cache = self.use_cache or (self.cache is not None and dialect.returns_unasked_cache)
        hidden_states = self._option("output_hidden_states")
        if not isinstance(hidden_states, bool | None):
            raise UnsupportedError("only some hidden states were asked for")
        self.wants_hidden_states = bool(hidden_states)
        if self.wants_hidden_states and getattr(self.config, "tie_last_hidden_states", None) is False:
            raise UnsupportedError("its last hidden state is to come before the final norm")

        self._ids: Any = given.get("input_ids")
        self._embeds: Any = given.get("inputs_embeds")
        if (self._ids is None) == (self._embeds is None):
            raise ValueError("give either input_ids or inputs_embeds, and not both")
        self._shape = given["inputs_embeds"].shape[:-1] if self._ids is None else self._ids.shape
        if not self._shape or 0 in self._shape:
            raise ValueError(f"the input must hold at least one token, but has shape {tuple(self._shape)}")
        self.queries: int = self._shape[-1]
        self.sequences: int = self._shape.numel() // self.queries

    def tensors(self) -> Iterator[Tensor]:
        for value in self._given.values():
            if isinstance(value, Tensor):
                yield value
            elif type(value) is dict:
                yield from filter(torch.is_tensor, value.values())

    def _require_understood(self) -> None:
        if "encoder_hidden_states" in self._given:
            raise UnsupportedError("it uses cross-attention")
        if unknown := self._given.keys() - _UNDERSTOOD:
            raise UnsupportedError(f"it was passed {', '.join(sorted(unknown))}")
        for tensor in self.tensors():
            if type(tensor) not in native.PLAIN_TENSORS or tensor.is_nested:
                raise UnsupportedError(f"an argument is a {type(tensor).__name__} that is not a plain dense tensor")

    def _option(self, name: str) -> Any:
        value = self._given.get(name)
        return getattr(self.config, name, None) if value is None else value

    def _places(self) -> Tensor | None:
        return self._given.get("cache_position") if self._dialect.takes_cache_position else None

    def _positions(self) -> Tensor | None:
        positions: Tensor | None = self._given.get("position_ids")
        return self._places() if positions is None else positions

    def require_places_after(self, past: int) -> None:
        """The stock mask follows `cache_position`, which is the places after the cached ones in any ordinary call."""
        places = self._places()
        if places is None or not native.may_synchronize(places):
            return
        if places.tolist() != list(range(past, past + self.queries)):
            raise UnsupportedError("its cache_position does not follow the cached positions")

    def foreign(self, cache: Any) -> ForeignForm:
        """For a cache that manages its own memory."""
        return ForeignForm(cache, self._places(), wants_places=self._dialect.takes_cache_position)

    def _token_embeddings(self, past: int) -> Any:
        if self._ids is None:
            return self._embeds
        # Checking stalls the GPU, and a single token after others is one that the model chose.
        if past == 0 or self.queries > 1:
            check_indices(self._table, self._ids, "token")
        return self._table(self._ids if self._ids.dim() == 2 else self._ids.reshape(-1, self.queries))

    def first_input(self, past: int) -> tuple[Tensor, Tensor | None]:
        """The first block's input, [sequences, queries, width], and any positions that the blocks are to apply."""
        raise NotImplementedError

    def _read_mask(self, mask: Tensor, keys: int) -> Tensor:
        """As a 2-D or 4-D one. Stock refuses the others, or each version and attention function reads them its way."""
        if mask.dim() not in (2, 4):
            raise UnsupportedError(f"its attention_mask has {mask.dim()} axes")
        if mask.shape[-1] == 1 < keys:
            raise UnsupportedError("its attention_mask has one column for several positions")
        is_added = mask.is_floating_point() and self._attention in ("eager", "sdpa")
        if mask.dim() == 4 and not (is_added or (mask.dtype == torch.bool and self._attention == "sdpa")):
            raise UnsupportedError(f"it has a 4-D attention_mask of {mask.dtype} for {self._attention} attention")
        return mask

    def masks(self, past: int, windows: Sequence[int], device: torch.device, *, sliding_cache: bool) -> masks.Masks:
        """`windows` has each block's. Under a `sliding_cache`, a 4-D mask covers only the keys that the cache holds."""
        keys = past + self.queries

        def checked(mask: Any) -> Tensor | None:
            if mask is None:
                return None
            if not isinstance(mask, Tensor):
                raise UnsupportedError(f"its attention_mask is a {type(mask).__name__}")
            covered = mask.shape[-1] if sliding_cache and mask.dim() == 4 else keys
            return masks.checked(self._read_mask(mask, covered), self.sequences, covered, device)

        if not versions.HONOURS_IS_CAUSAL and self._given.get("is_causal") is False:
            raise UnsupportedError("is_causal is left to the attention function in this version of transformers")
        given = self._given.get("attention_mask")
        if isinstance(given, dict) and self._dialect.row.windows == "by_layer" and self._dialect.follows_windows:
            # They go to the attention function as they are, and only sdpa takes None for a causal one.
            if any(self._attention != "sdpa" if each is None else len(each.shape) != 4 for each in given.values()):
                raise UnsupportedError("its attention masks by layer type are not all 4-D")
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
        if not splits and not self._attention.startswith("flash"):
            return None
        packed = masks.of_packed_sequences(positions.reshape(-1, self.queries))
        if packed is not None and not splits:
            raise UnsupportedError("its sequences are packed for flash or paged attention")
        return packed

    def _attentions(self, layers: int) -> dict[str, tuple[None, ...]]:
        """What stock returns for them from an attention function that gives none."""
        if not self._wants_attentions:
            return {}
        if "output_attentions" in self._dialect.positional:
            crosses = getattr(self.config, "add_cross_attention", False)
            return {"attentions": (None,) * layers} | ({"cross_attentions": (None,) * layers} if crosses else {})
        fields = [name for name in self._dialect.output_class.__dataclass_fields__ if name.endswith("attentions")]
        return dict.fromkeys(fields if versions.RETURNS_EMPTY_OUTPUTS else (), ())

    def output(self, states: Sequence[Tensor], cache: Any, layers: int) -> Any:
        """`states` is each block's input, if they were asked for, and then the result."""
        last = states[-1] if len(self._shape) == 2 else states[-1].view(-1, *self._shape[1:], states[-1].shape[-1])
        hidden_states = (*states[:-1], last) if self.wants_hidden_states else None
        # By position, as the cache's name varies.
        output = self._dialect.output_class(
            last, cache if self._returns_cache else None, hidden_states, **self._attentions(layers)
        )
        # Some versions mark a stack whose caller will make the tuple.
        as_tuple = self._option("return_dict") is False and getattr(self._model, "_is_top_level_module", True)
        return output.to_tuple() if as_tuple else output
