"""One model's blocks, bound to the op as their weights are now."""

from typing import Any

import torch
from torch import Tensor

from opsmith.inference import masks, native
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import BlockDescription, Norm, Projection, Rotation, StackDescription
from opsmith.inference.matrix import matrices_alike, vector

_COUNTED = 4096


def bind_norm(op: Any, norm: Norm) -> Any:
    if norm.bias is None:
        return op.rms_norm(vector(norm.weight), float(norm.epsilon))
    return op.layer_norm(vector(norm.weight), vector(norm.bias), float(norm.epsilon))


def _matrices(op: Any, *projections: Projection) -> list[Any]:
    return [matrix.handle for matrix in matrices_alike(op, projections)]


def _attention_layer(op: Any, block: BlockDescription) -> Any:
    parts = (bind_norm(op, block.attention_norm), _matrices(op, *block.qkv), *_matrices(op, block.output))
    head_norms = [bind_norm(op, norm) for norm in block.head_norms]
    return op.attention_of(*parts, head_norms, block.heads.queries, block.heads.keys, block.scale, block.window)


def _mlp_layer(op: Any, block: BlockDescription) -> Any:
    parts = (bind_norm(op, block.mlp_norm), _matrices(op, *block.up), *_matrices(op, block.down))
    return op.mlp_of(*parts, block.activation)


class Stack:
    def __init__(self, description: StackDescription) -> None:
        self.op = op = native.load_op()
        blocks = description.blocks
        self.heads, self.rope = blocks[0].heads, description.rope
        self.dtype, self.device = blocks[0].qkv[0].weight.dtype, blocks[0].qkv[0].weight.device
        self.windows = [block.window for block in blocks]
        # Where only some layers slide, they have a store of their own in the cache.
        self.stores = tuple(int(window > 0 and 0 in self.windows) for window in self.windows)
        self._window_of_store = [min(self.windows), max(self.windows)]
        layers = [_attention_layer(op, block) for block in blocks], [_mlp_layer(op, block) for block in blocks]
        norm = self.final_norm = description.final_norm
        self.handle = op.stack_without_norm(*layers) if norm is None else op.stack(*layers, bind_norm(op, norm))
        self._workspaces: dict[int, Tensor] = {}
        # A slice of it spares a decoding step a kernel. A user's CUDA graph might outlive it, and so gets none.
        self._counting = torch.arange(_COUNTED if self.rope else 0, device="cpu").view(-1, 1, 1).to(self.device)
        self.language_model: Any = None  # engine_model's

    def rotation(self, x: Tensor, past: int, positions: Tensor | None = None) -> Rotation | None:
        """None unless the model has RoPE. Without `positions`, they follow `past` others."""
        if self.rope is None:
            return None
        sequences, queries, _ = x.shape
        if positions is None and sequences == queries == 1 and past < _COUNTED and native.may_synchronize(x):
            positions = self._counting[past]
        elif positions is None:
            positions = torch.arange(past, past + queries, device=x.device).expand(sequences, -1).contiguous()
        return self.rope.at(x, positions)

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
