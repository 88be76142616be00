"""What goes into the first block, and the masks that it takes, for learned positions and for RoPE."""

import torch
import transformers
from torch import Tensor, nn

from opsmith.inference import native, versions
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families.call import Call, check_indices, too_long

# Before, GPT-2 made its own additive mask, by arithmetic on a 2-D one.
_TAKES_4D_MASKS_SINCE = (4, 52)
# Before, SDPA dropped a single token's mask of ones, whatever its length. CosyVoice relies on that.
_PADS_SHORT_MASKS_SINCE = (4, 53)


class LearnedCall(Call):
    def _read_mask(self, mask: Tensor, keys: int) -> Tensor:
        if mask.dim() < 4 and mask.shape[:-1] == self._shape[:-1]:
            mask = mask.reshape(self.sequences, -1)
        mask = super()._read_mask(mask, keys)
        is_old = versions.TRANSFORMERS < _TAKES_4D_MASKS_SINCE
        if mask.dim() == 4:
            hides_the_future = self._attention == "eager" and "bias" in self._model.h[0].attn._buffers
            if is_old or hides_the_future:
                raise UnsupportedError("this version of transformers reads a 4-D attention_mask in a way of its own")
        elif is_old and mask.is_floating_point() and native.may_synchronize(mask) and (mask * (1 - mask)).any():
            raise UnsupportedError("its attention_mask holds other values than 0 and 1")
        return mask

    def first_input(self, past: int) -> tuple[Tensor, Tensor | None]:
        model = self._model
        table = model.wpe
        positions = self._positions()
        total = past + self.queries
        if isinstance(table, nn.Embedding) and total > table.num_embeddings:
            # Padding can make a sequence longer than its positions.
            needed = total if positions is None else int(positions.max()) + 1
            if needed > table.num_embeddings:
                raise too_long(needed, table.num_embeddings)
        tokens = self._token_embeddings(past)
        if positions is None:
            positions = torch.arange(past, total, device=tokens.device)
        elif past == 0 or self.queries > 1:
            check_indices(table, positions, "position")
        if positions.dim() != 2:
            positions = positions.reshape(-1, positions.shape[-1])
        if tokens.dim() != 3:
            tokens = tokens.reshape(self.sequences, self.queries, -1)
        x = tokens + table(positions)
        if (token_types := self._given.get("token_type_ids")) is not None:
            if past == 0 or self.queries > 1:
                check_indices(model.wte, token_types, "token type")
            x = x + model.wte(token_types.reshape(-1, self.queries))
        return model.drop(x), None


class RotaryCall(Call):
    def _read_mask(self, mask: Tensor, keys: int) -> Tensor:
        may_be_dropped = (
            mask.shape[1:] == (1,)
            and versions.TRANSFORMERS < _PADS_SHORT_MASKS_SINCE
            and (self.queries, self._attention) == (1, "sdpa")
            and isinstance(self.cache, tuple | transformers.DynamicCache)
            and keys < (getattr(self.config, "sliding_window", None) or keys + 1)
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
