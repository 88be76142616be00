"""One model's blocks, bound to the op as their weights are now."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith.inference import masks, native
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import BlockDescription, Norm, Rotation, StackDescription
from opsmith.inference.matrix import Matrix, matrices_alike, vector

# By the number that the op returns.
_PATHS = dict(enumerate(("cpu", "cuda", "cuda_persistent")))


@dataclass(frozen=True)
class Block:
    """A BlockDescription with the op's norms and matrices."""

    attention_norm: Any
    qkv: list[Matrix]
    output: Matrix
    head_norms: list[Any]
    scale: float
    window: int
    mlp_norm: Any
    up: list[Matrix]
    down: Matrix
    activation: str


def _norm(op: Any, norm: Norm) -> Any:
    if norm.bias is None:
        return op.rms_norm(vector(norm.weight), float(norm.epsilon))
    return op.layer_norm(vector(norm.weight), vector(norm.bias), float(norm.epsilon))


def _block(op: Any, block: BlockDescription) -> Block:
    return Block(
        attention_norm=_norm(op, block.attention_norm),
        qkv=matrices_alike(op, block.qkv),
        output=matrices_alike(op, [block.output])[0],
        head_norms=[_norm(op, norm) for norm in block.head_norms],
        scale=block.scale,
        window=block.window,
        mlp_norm=_norm(op, block.mlp_norm),
        up=matrices_alike(op, block.up),
        down=matrices_alike(op, [block.down])[0],
        activation=block.activation,
    )


class Stack:
    def __init__(self, description: StackDescription) -> None:
        self.op = op = native.load_op()
        self.blocks = [_block(op, block) for block in description.blocks]
        self.final_norm = _norm(op, description.final_norm)
        self.heads, self.rope = description.blocks[0].heads, description.rope
        self.windows = [block.window for block in self.blocks]
        self.dtype, self.device = self.blocks[0].qkv[0].dtype, self.blocks[0].qkv[0].device
        self.most_tokens = native.MOST_TOKENS[self.device.type]
        self._handle = op.stack(
            [self._attention_layer(block) for block in self.blocks],
            [self._mlp_layer(block) for block in self.blocks],
            self.final_norm,
        )
        self._workspaces: dict[int, Tensor] = {}

    def _attention_layer(self, block: Block) -> Any:
        qkv = [matrix.handle for matrix in block.qkv]
        sizes = (self.heads.queries, self.heads.keys, block.scale, block.window)
        return self.op.attention_of(block.attention_norm, qkv, block.output.handle, block.head_norms, *sizes)

    def _mlp_layer(self, block: Block) -> Any:
        up = [matrix.handle for matrix in block.up]
        return self.op.mlp_of(block.mlp_norm, up, block.down.handle, block.activation)

    def rotation(self, x: Tensor, past: int, positions: Tensor | None = None) -> Rotation | None:
        """None unless the model has rotary positions. Without `positions`, they follow `past` others."""
        if self.rope is None:
            return None
        sequences, queries, _ = x.shape
        if positions is None:
            positions = torch.arange(past, past + queries, device=x.device).expand(sequences, -1).contiguous()
        return self.rope.at(x, positions)

    def _workspace(self, x: Tensor) -> Tensor:
        """On a GPU each stream keeps one, because a step's graph holds its address."""
        size = self.op.workspace_size(self._handle, x.shape[0] * x.shape[1])
        if not x.is_cuda or torch.cuda.is_current_stream_capturing():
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
        mask: Tensor | None,
        out: Tensor,
        inputs: Tensor | None,
        rotation: Rotation | None = None,
    ) -> str:
        """Runs `x` as the last positions of `kv_cache`, and returns the path. `inputs` receives each block's input."""
        sequences, queries, _ = x.shape
        mask = masks.for_kernels(mask, sequences, self.heads.queries, queries)
        past = kv_cache.length - queries
        rotation = rotation or self.rotation(x, past)
        rest = (kv_cache.store, past, mask, self._workspace(x), out, inputs)
        if rotation is None:
            return _PATHS[self.op.step(self._handle, x.contiguous(), *rest)]
        return _PATHS[self.op.rotary_step(self._handle, x.contiguous(), *rotation, *rest)]
