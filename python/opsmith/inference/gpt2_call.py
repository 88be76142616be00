"""What is GPT-2's own in a call: learnt positions, token types and dropout."""

import torch
from torch import Tensor, nn

from opsmith.inference.call import Call, check_indices, too_long
from opsmith.inference.override import is_hooked


class Gpt2Call(Call):
    def needs_real_gradients(self) -> bool:
        after_tokens = (self._model.wpe, self._model.drop)
        return super().needs_real_gradients() or any(
            isinstance(part, nn.Module) and is_hooked(part) for part in after_tokens
        )

    def first_input(self, tokens: Tensor, past: int) -> tuple[Tensor, Tensor | None]:
        model = self._model
        table = model.wpe
        positions = self._positions()
        total = past + self.queries
        if isinstance(table, nn.Embedding) and total > table.num_embeddings:
            # Padding can make a sequence longer than its positions.
            needed = total if positions is None else int(positions.max()) + 1
            if needed > table.num_embeddings:
                raise too_long(needed, table.num_embeddings)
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
