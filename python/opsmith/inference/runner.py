"""Takes embeddings through a model's blocks, by the fastest way that suits the call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith.inference import prefill, versions
from opsmith.inference.family import StackDescription
from opsmith.inference.key_values import CacheShape, KeyValues
from opsmith.inference.stack import Stack
from opsmith.inference.weights import SequenceCount


@dataclass
class Request:
    x: Tensor  # [sequences, queries, width]
    mask: Tensor | None = None
    past: KeyValues | None = None
    # A transformers Cache that takes the place of `past`, and the number of positions in it.
    foreign_cache: Any = None
    foreign_length: int = 0
    head_weights: Tensor | None = None
    wants_cache: bool = True
    wants_block_inputs: bool = False

    @property
    def past_length(self) -> int:
        return self.foreign_length if self.past is None else self.past.length


@dataclass
class Result:
    hidden: Tensor
    key_values: KeyValues | None
    block_inputs: Tensor | None


class Runner:
    def __init__(self, description: StackDescription, sequences: SequenceCount) -> None:
        self._description = description
        self.sequences = sequences
        self.stack = Stack(description, sequences)

    def cache_shape(self, sequences: int) -> CacheShape:
        stack = self.stack
        return CacheShape(len(stack.blocks), sequences, stack.heads, stack.head_size, stack.dtype, stack.device)

    def run(self, request: Request) -> Result:
        """Call it without autograd."""
        x = request.x
        sequences, queries, _ = x.shape
        if request.past_length == 0:
            self.sequences.begun += 1
        few = sequences * queries <= self.stack.most_tokens
        if few and not self.stack.copies.refresh():
            self.stack = Stack(self._description, self.sequences)
        stack = self.stack
        in_one_call = few and request.foreign_cache is None and request.head_weights is None

        key_values = None
        if request.past is not None:
            key_values = request.past.extended(queries)
        elif request.foreign_cache is None and (request.wants_cache or in_one_call):
            key_values = KeyValues.allocate(self.cache_shape(sequences), queries, exact=not request.wants_cache)
        # CUDA's autocast runs the final norm in float32.
        dtype = torch.float32 if x.is_cuda and versions.autocast_dtype("cuda") else stack.dtype
        hidden = x.new_empty(x.shape, dtype=dtype)
        block_inputs = x.new_empty((len(stack.blocks), *x.shape)) if request.wants_block_inputs else None

        if in_one_call and key_values is not None:
            stack.step(x, key_values, request.mask, hidden, block_inputs)
        else:
            remember = _into_foreign(request) if request.foreign_cache is not None else _into_own(key_values, queries)
            attending = prefill.Attending(request.past_length, request.mask, remember, request.head_weights)
            prefill.run_layers(stack, x, attending, hidden, block_inputs)
        return Result(hidden, key_values, block_inputs)


def _into_own(key_values: KeyValues | None, queries: int) -> prefill.Remember:
    if key_values is None:
        return lambda _, new: (new[0], new[1])
    past = key_values.length - queries
    filled = key_values.filled()
    room = filled.narrow(4, past, queries)

    def remember(layer: int, new: Tensor) -> tuple[Tensor, Tensor]:
        room[layer] = new
        everything = filled[layer] if past else new
        return everything[0], everything[1]

    return remember


def _into_foreign(request: Request) -> prefill.Remember:
    past, total = request.past_length, request.past_length + request.x.shape[1]
    extra = []
    if versions.TAKES_CACHE_POSITION:
        extra.append({"cache_position": torch.arange(past, total, device=request.x.device)})

    def remember(layer: int, new: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = request.foreign_cache.update(new[0], new[1], layer, *extra)
        return keys[:, :, :total], values[:, :, :total]

    return remember
