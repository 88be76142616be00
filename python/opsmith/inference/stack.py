"""One model's blocks, bound to the op as their weights are now."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith.inference import masks, native, versions
from opsmith.inference.caches.kv_cache import CacheShape, KvCache
from opsmith.inference.description import Mixture, Norm, Projection, UnsupportedError
from opsmith.inference.matrix import bind_norm
from opsmith.inference.rope import ModuleRope, Rotation

_COUNTED = 4096


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class Block(NamedTuple):
    attention: Any  # the op's handles
    mlp: Any
    heads: Heads
    window: int  # how many positions a query sees, its own included; 0 for all
    matrices: Sequence[Sequence[Projection]]  # by the input that they share, in the order of the op's `trace_block`
    experts: Mixture | None  # beside those, which are then a shared expert's or none


class Stack:
    """A second RoPE is that of the layers with a window. `scales` multiply the input, and what each layer adds."""

    # Past this many positions the stock code applies some window in a way of its own, and has to run.
    most_positions: float = math.inf
    # Of the blocks' inputs, where the model's own type cannot hold them.
    states_dtype: torch.dtype | None = None

    def __init__(
        self, blocks: Sequence[Block], final_norm: Norm | None, ropes: Sequence[ModuleRope], scales: tuple[float, float]
    ) -> None:
        self.op = op = native.load_op()
        self.blocks, self.heads, self.final_norm, self.scales = blocks, blocks[0].heads, final_norm, scales
        self.rope, self._local_rope, *_ = *ropes, None, None
        self.dtype, self.device = blocks[0].matrices[0][0].weight.dtype, blocks[0].matrices[0][0].weight.device
        self.windows = [block.window for block in blocks]
        # Where only some layers slide, they have a store of their own in the cache.
        self.stores = tuple(int(window > 0 and 0 in self.windows) for window in self.windows)
        self._window_of_store = [min(self.windows), max(self.windows)]
        layers = [block.attention for block in blocks], [block.mlp for block in blocks]
        handle = op.stack(*layers, bind_norm(final_norm)) if final_norm else op.stack_without_norm(*layers)
        if (local := self._local_rope) is not None:
            if local.steady_below != math.inf:
                raise UnsupportedError("the RoPE of its sliding layers changes with the length")
            with torch.inference_mode(False):
                self._local_frequencies = local.frequencies().to(self.device, torch.float32, copy=True)
            handle = op.with_local_rope(handle, self._local_frequencies, local.amplitude)
        self.handle = op.scaled(handle, 1, *scales, 1)
        self._workspaces: dict[int, Tensor] = {}
        # A slice of it spares a decoding step a kernel. A user's CUDA graph might outlive it, and so gets none.
        self._counting = torch.arange(_COUNTED if self.rope else 0, device="cpu").view(-1, 1, 1).to(self.device)
        self.language_model: Any = None  # engine_model's

    def rotation(self, x: Tensor, past: int, positions: Tensor | None = None) -> Rotation | None:
        """None unless the model has RoPE. Without `positions`, they follow `past` others."""
        if self.rope is None:
            return None
        if self._local_rope is not None:
            self._local_frequencies.copy_(self._local_rope.frequencies())
        sequences, queries, _ = x.shape
        if positions is None and sequences == queries == 1 and past < _COUNTED and native.may_synchronize(x):
            positions = self._counting[past]
        elif positions is None:
            positions = torch.arange(past, past + queries, device=x.device).expand(sequences, -1).contiguous()
        return self.rope.at(x, positions)

    def cache_shape(self, sequences: int, limits: tuple[int | None, ...]) -> CacheShape:
        return CacheShape(self.stores, limits, sequences, self.heads.keys, self.heads.size, self.dtype, self.device)

    def output_dtype(self, x: Tensor) -> torch.dtype:
        norm = self.final_norm
        if norm is None or norm.bias is None:
            return torch.promote_types(self.dtype if norm is None else norm.weight.dtype, x.dtype)
        # CUDA's autocast runs a LayerNorm in float32.
        return torch.float32 if x.is_cuda and versions.autocast_dtype("cuda") else self.dtype

    def _workspace(self, x: Tensor) -> Tensor:
        """For decoding on a GPU each stream keeps one, because a step's graph holds its address."""
        sequences, queries, _ = x.shape
        size = self.op.workspace_size(self.handle, sequences * queries)
        if not x.is_cuda or queries > 1 or torch.cuda.is_current_stream_capturing():
            return torch.empty(size, dtype=torch.float32, device=self.device)
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        workspace = self._workspaces.get(stream)
        if workspace is None or workspace.numel() < size:
            with torch.inference_mode(False):
                workspace = self._workspaces[stream] = torch.empty(size, dtype=torch.float32, device=self.device)
        return workspace

    def step(
        self,
        x: Tensor,
        kv_cache: KvCache,
        mask: masks.Masks,
        out: Tensor,
        inputs: Tensor | None,
        rotation: Rotation | None,
    ) -> str:
        """Runs `x` as the last positions of `kv_cache`, and returns the path. `inputs` receives each block's input."""
        sequences, queries, _ = x.shape
        views = []
        for store, window in zip(kv_cache.stores, self._window_of_store, strict=False):
            held = store.end - store.start
            own = mask[window] if isinstance(mask, dict) else mask
            own = masks.for_kernels(own, (sequences, self.heads.queries, queries), kv_cache.length - held)
            views.append((store.for_step(), held - queries, own))
        x, rest = x.contiguous(), (self._workspace(x), out, inputs)
        if rotation is None:
            return native.PATHS[self.op.step(self.handle, x, *views[0], *rest)]
        if len(views) == 1:
            return native.PATHS[self.op.rotary_step(self.handle, x, *rotation, *views[0], *rest)]
        return native.PATHS[self.op.hybrid_step(self.handle, x, *rotation, *zip(*views, strict=True), *rest)]
