"""Takes embeddings through a model's blocks, by the fastest way that suits the call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opsmith.inference import prefill, versions
from opsmith.inference.attention import Attending, Remember
from opsmith.inference.family import Rotation, StackDescription
from opsmith.inference.foreign_cache import ForeignCache
from opsmith.inference.key_values import CacheShape, KeyValues
from opsmith.inference.masks import Masks
from opsmith.inference.stack import Stack
from opsmith.inference.weights import SequenceCount


@dataclass
class Request:
    x: Tensor  # [sequences, queries, width]
    mask: Masks = None
    past: KeyValues | None = None
    rotation: Rotation | None = None  # by default, that of the positions that follow the past
    foreign: ForeignCache | None = None  # takes the place of `past`
    head_weights: Tensor | None = None
    wants_cache: bool = True
    wants_block_inputs: bool = False

    @property
    def past_length(self) -> int:
        holder = self.past or self.foreign
        return 0 if holder is None else holder.length


@dataclass
class Result:
    hidden: Tensor
    key_values: KeyValues | None
    block_inputs: Tensor | None


class Runner:
    def __init__(self, description: StackDescription, sequences: SequenceCount) -> None:
        self._description = description
        self.sequences = sequences
        self._most_positions = description.most_positions
        self.stack = Stack(description, sequences)

    def cache_shape(self, sequences: int) -> CacheShape:
        stack = self.stack
        return CacheShape(len(stack.blocks), sequences, stack.heads.keys, stack.heads.size, stack.dtype, stack.device)

    def reaches(self, length: int, *, cached: bool = True) -> bool:
        """Whether a sequence of this length gets the answer of the stock code, run with a cache or without."""
        rotary = self.stack.rotary
        # Without a cache, all keys are turned anew when the frequencies change.
        if not cached and rotary is not None and length >= rotary.steady_below:
            return False
        return self._most_positions is None or length <= self._most_positions

    def run(self, request: Request) -> Result:
        """Call it without autograd."""
        x, mask, past = request.x, request.mask, request.past_length
        sequences, queries, _ = x.shape
        if past == 0:
            self.sequences.begun += 1
        few = sequences * queries <= self.stack.most_tokens
        if few and not self.stack.copies.refresh():
            self.stack = Stack(self._description, self.sequences)
        stack = self.stack
        in_one_call = few and request.foreign is None and request.head_weights is None and not isinstance(mask, dict)
        rotation = request.rotation or stack.rotation(x, past)

        key_values = None
        if request.past is not None:
            key_values = request.past.extended(queries)
        elif request.foreign is None and (request.wants_cache or in_one_call):
            key_values = KeyValues.allocate(self.cache_shape(sequences), queries, exact=not request.wants_cache)
        # CUDA's autocast runs a final LayerNorm in float32.
        widened = self._description.final_norm.bias is not None and x.is_cuda and versions.autocast_dtype("cuda")
        hidden = x.new_empty(x.shape, dtype=torch.float32 if widened else stack.dtype)
        block_inputs = x.new_empty((len(stack.blocks), *x.shape)) if request.wants_block_inputs else None

        if in_one_call and key_values is not None and not isinstance(mask, dict):
            stack.step(x, key_values, mask, hidden, block_inputs, rotation)
        else:
            remember = _into_own(key_values, queries) if request.foreign is None else request.foreign.remember
            attending = Attending(past, mask, remember, request.head_weights)
            prefill.run_layers(stack, x, attending, hidden, block_inputs, rotation)
        return Result(hidden, key_values, block_inputs)


def _into_own(key_values: KeyValues | None, queries: int) -> Remember:
    if key_values is None:
        return lambda _, keys, values: (keys, values)
    past = key_values.length - queries
    filled = key_values.filled()
    room = filled.narrow(4, past, queries)

    def remember(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        room[layer, 0], room[layer, 1] = keys, values
        return (filled[layer, 0], filled[layer, 1]) if past else (keys, values)

    return remember
