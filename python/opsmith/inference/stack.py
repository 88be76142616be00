"""One model's blocks, bound to the op as their weights are now."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import masks, native
from opsmith.inference.family import Projection, StackDescription
from opsmith.inference.key_values import KeyValues
from opsmith.inference.weights import CompactCopies, Matrix, SequenceCount, lay_out, matrices_alike


@dataclass(frozen=True)
class Block:
    attention_norm: Any
    qkv: Matrix
    output: Matrix
    scale: float
    mlp_norm: Any
    up: Matrix
    down: Matrix
    activation: str


class Stack:
    def __init__(self, description: StackDescription, sequences: SequenceCount) -> None:
        self.op = op = native.load_op()

        def norm(module: nn.LayerNorm) -> Any:
            return op.layer_norm(lay_out(module.weight), lay_out(module.bias), float(module.eps))

        def matrix(projection: Projection) -> Matrix:
            return matrices_alike(op, [projection])[0]

        self.blocks = [
            Block(
                attention_norm=norm(block.attention_norm),
                qkv=matrix(block.qkv),
                output=matrix(block.output),
                scale=block.scale,
                mlp_norm=norm(block.mlp_norm),
                up=matrix(block.up),
                down=matrix(block.down),
                activation=block.activation,
            )
            for block in description.blocks
        ]
        self.final_norm = norm(description.final_norm)
        self.heads, self.head_size = description.heads, description.head_size
        self.dtype, self.device = self.blocks[0].qkv.weight.dtype, self.blocks[0].qkv.weight.device
        self.most_tokens = native.MOST_TOKENS[self.device.type]
        matrices = [each for block in self.blocks for each in (block.qkv, block.output, block.up, block.down)]
        self.copies = CompactCopies(op, matrices, sequences)
        self._handle = op.stack(
            [self._attention_layer(block) for block in self.blocks],
            [self._mlp_layer(block) for block in self.blocks],
            self.final_norm,
        )
        self._workspaces: dict[int, Tensor] = {}

    def _attention_layer(self, block: Block) -> Any:
        qkv, output = block.qkv, block.output
        return self.op.attention_layer(
            block.attention_norm, qkv.compact, qkv.bias, output.compact, output.bias, self.heads, block.scale
        )

    def _mlp_layer(self, block: Block) -> Any:
        up, down = block.up, block.down
        return self.op.mlp_layer(block.mlp_norm, up.compact, up.bias, down.compact, down.bias, block.activation)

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

    def step(self, x: Tensor, key_values: KeyValues, mask: Tensor | None, out: Tensor, inputs: Tensor | None) -> None:
        """Runs `x` as the last positions of `key_values`, in one call. `inputs` receives each block's input."""
        sequences, queries, _ = x.shape
        mask = masks.for_kernels(mask, sequences, self.heads, queries)
        past = key_values.length - queries
        self.op.step(self._handle, x.contiguous(), key_values.store, past, mask, self._workspace(x), out, inputs)
