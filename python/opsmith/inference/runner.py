"""Takes embeddings through a model's blocks, by the fastest way that suits the call."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opsmith.inference import prefill, versions
from opsmith.inference.attention import Attending, Remember
from opsmith.inference.caches.foreign import ForeignCache
from opsmith.inference.caches.kv_cache import CacheShape, KvCache
from opsmith.inference.description import Rotation, StackDescription
from opsmith.inference.masks import Masks
from opsmith.inference.stack import Stack
from opsmith.inference.stats import Stats


@dataclass
class Request:
    x: Tensor  # [sequences, queries, width]
    mask: Masks = None
    past: KvCache | None = None
    rotation: Rotation | None = None  # by default, that of the positions that follow the past
    foreign: ForeignCache | None = None  # takes the place of `past`
    wants_cache: bool = True
    wants_block_inputs: bool = False

    @property
    def past_length(self) -> int:
        holder = self.past or self.foreign
        return 0 if holder is None else holder.length


@dataclass
class Result:
    hidden: Tensor
    kv_cache: KvCache | None
    block_inputs: Sequence[Tensor]  # each in memory of its own


class Runner:
    def __init__(self, description: StackDescription, stats: Stats) -> None:
        self._final_norm = description.final_norm
        self._most_positions = description.most_positions
        self._stats = stats
        self.stack = Stack(description)

    def cache_shape(self, sequences: int) -> CacheShape:
        stack = self.stack
        return CacheShape(len(stack.blocks), sequences, stack.heads.keys, stack.heads.size, stack.dtype, stack.device)

    def reaches(self, length: int, *, cached: bool = True) -> bool:
        """Whether a sequence of this length gets the answer of the stock code, run with a cache or without."""
        rope = self.stack.rope
        # Without a cache, all keys are turned anew when the frequencies change.
        if not cached and rope is not None and length >= rope.steady_below:
            return False
        return self._most_positions is None or length <= self._most_positions

    def run(self, request: Request) -> Result:
        """Call it without autograd."""
        x, mask, past = request.x, request.mask, request.past_length
        sequences, queries, _ = x.shape
        stack = self.stack
        in_one_call = (
            sequences * queries <= stack.most_tokens and request.foreign is None and not isinstance(mask, dict)
        )
        rotation = request.rotation or stack.rotation(x, past)

        kv_cache = None
        if request.past is not None:
            kv_cache = request.past.extended(queries)
        elif request.foreign is None and (request.wants_cache or in_one_call):
            kv_cache = KvCache.allocate(self.cache_shape(sequences), queries, exact=not request.wants_cache)
        hidden = x.new_empty(x.shape, dtype=self._output_dtype(x))

        block_inputs: list[Tensor] = []
        if in_one_call and kv_cache is not None and not isinstance(mask, dict):
            together = x.new_empty((len(stack.blocks), *x.shape)) if request.wants_block_inputs else None
            path = stack.step(x, kv_cache, mask, hidden, together, rotation)
            if together is not None:
                # One launch copies them all.
                block_inputs += torch._foreach_mul(together.unbind(), 1)
        else:
            path = "layer_by_layer"
            remember = _into_own(kv_cache, queries) if request.foreign is None else request.foreign.remember
            kept = block_inputs if request.wants_block_inputs else None
            prefill.run_layers(stack, x, Attending(past, mask, remember), hidden, kept, rotation)
        self._stats.count("blocks", path)
        return Result(hidden, kv_cache, block_inputs)

    def _output_dtype(self, x: Tensor) -> torch.dtype:
        norm = self._final_norm
        if norm.bias is None:
            return torch.promote_types(norm.weight.dtype, x.dtype)
        # CUDA's autocast runs a LayerNorm in float32.
        return torch.float32 if x.is_cuda and versions.autocast_dtype("cuda") else self.stack.dtype


def _into_own(kv_cache: KvCache | None, queries: int) -> Remember:
    if kv_cache is None:
        return lambda _, keys, values: (keys, values)
    past = kv_cache.length - queries
    filled = kv_cache.filled()
    room = filled.narrow(4, past, queries)

    def remember(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        room[layer, 0], room[layer, 1] = keys, values
        return (filled[layer, 0], filled[layer, 1]) if past else (keys, values)

    return remember
