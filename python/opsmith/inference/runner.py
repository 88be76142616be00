"""Takes embeddings through a model's blocks, in one step of the op."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opsmith.inference import versions
from opsmith.inference.caches.kv_cache import CacheShape, KvCache
from opsmith.inference.description import Rotation, StackDescription
from opsmith.inference.masks import Masks
from opsmith.inference.stack import Stack
from opsmith.inference.stats import Stats


@dataclass
class Result:
    hidden: Tensor
    block_inputs: Sequence[Tensor]  # each in memory of its own


class Runner:
    def __init__(self, description: StackDescription, stats: Stats) -> None:
        self._final_norm = description.final_norm
        self._most_positions = description.most_positions
        self._stats = stats
        self.stack = Stack(description)

    def cache_shape(self, sequences: int, limits: tuple[int | None, ...]) -> CacheShape:
        stack = self.stack
        return CacheShape(
            stack.stores, limits, sequences, stack.heads.keys, stack.heads.size, stack.dtype, stack.device
        )

    def reaches(self, length: int) -> bool:
        """Whether a sequence of this length gets the answer of the stock code."""
        return self._most_positions is None or length <= self._most_positions

    def run(
        self, x: Tensor, kv_cache: KvCache, mask: Masks, rotation: Rotation | None, *, wants_block_inputs: bool
    ) -> Result:
        """Runs `x`, [sequences, queries, width], as the last positions of `kv_cache`. Call it without autograd."""
        hidden = x.new_empty(x.shape, dtype=self.output_dtype(x))
        together = x.new_empty((len(self.stack.windows), *x.shape)) if wants_block_inputs else None
        self._stats.count("blocks", self.stack.step(x, kv_cache, mask, hidden, together, rotation))
        # One launch copies them all.
        return Result(hidden, () if together is None else torch._foreach_mul(together.unbind(), 1))

    def output_dtype(self, x: Tensor) -> torch.dtype:
        norm = self._final_norm
        if norm is None or norm.bias is None:
            return torch.promote_types(self.stack.dtype if norm is None else norm.weight.dtype, x.dtype)
        # CUDA's autocast runs a LayerNorm in float32.
        return torch.float32 if x.is_cuda and versions.autocast_dtype("cuda") else self.stack.dtype
