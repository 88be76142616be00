"""What is the Llama-shaped families' own in a call: the positions for RoPE."""

import torch
from torch import Tensor

from opsmith.inference.description import UnsupportedError
from opsmith.inference.families.call import Call


class LlamaCall(Call):
    def first_input(self, past: int) -> tuple[Tensor, Tensor | None]:
        if len(self._shape) != 2:
            raise ValueError(f"the input must be [sequences, positions], but has shape {tuple(self._shape)}")
        tokens = self._token_embeddings(past)
        positions = self._positions()
        if positions is None:
            return tokens, None
        if positions.is_floating_point():
            raise UnsupportedError("its position_ids are not integers")
        shape = (self.sequences, self.queries)
        if positions.shape != shape:
            if positions.dim() > 2 or any(
                size not in (1, needed) for size, needed in zip(positions.shape[::-1], shape[::-1], strict=False)
            ):
                raise ValueError(f"position_ids has shape {tuple(positions.shape)}, but the input has {shape}")
            positions = positions.expand(shape)
        return tokens, positions.to(tokens.device, torch.int64).contiguous()
