"""What is the Llama-shaped families' own in a call: the positions for RoPE, and a short mask."""

import torch
import transformers
from torch import Tensor

from opsmith.inference import native, versions
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families.call import Call

# Before, SDPA dropped a single token's mask of ones, whatever its length. CosyVoice relies on that.
_PADS_SHORT_MASKS_SINCE = (4, 53)


class LlamaCall(Call):
    def _read_mask(self, mask: Tensor, keys: int) -> Tensor:
        may_be_dropped = (
            mask.shape[1:] == (1,)
            and versions.TRANSFORMERS < _PADS_SHORT_MASKS_SINCE
            and (self.queries, self._attention) == (1, "sdpa")
            and isinstance(self.cache, tuple | transformers.DynamicCache)
            and keys < (getattr(self._config, "sliding_window", None) or keys + 1)
            and native.may_synchronize(mask)
        )
        return super()._read_mask(mask.expand(-1, keys) if may_be_dropped and (mask == 1).all() else mask, keys)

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
