"""What is the Llama-shaped families' own in a call: rotary positions, and the arguments that only stock can follow."""

from typing import Any

import torch
from torch import Tensor

from opsmith.inference import foreign_cache, versions
from opsmith.inference.call import Call
from opsmith.inference.family import UnsupportedError

# Before, a 4-D mask held flags, and each version laid it over the causal mask in another way.
_ADDS_4D_MASKS = versions.TRANSFORMERS >= (4, 42)


class LlamaCall(Call):
    def foreign(self, cache: Any) -> foreign_cache.ForeignCache:
        if not foreign_cache.keeps_order(cache):
            raise UnsupportedError(f"its cache is a {type(cache).__name__}, which may move or turn its keys")
        return super().foreign(cache)

    def first_input(self, tokens: Tensor, past: int) -> tuple[Tensor, Tensor | None]:
        if tokens.dim() != 3:
            raise ValueError(f"the input must be [sequences, positions], but has shape {tuple(self._shape)}")
        mask = self._given.get("attention_mask")
        if not _ADDS_4D_MASKS and isinstance(mask, Tensor) and mask.dim() == 4:
            raise UnsupportedError("this version of transformers reads a 4-D attention_mask in a way of its own")
        if not versions.HONOURS_IS_CAUSAL and self._given.get("is_causal") is False:
            raise UnsupportedError("is_causal is left to the attention function in this version of transformers")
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
