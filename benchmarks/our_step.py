"""opsmith's decode step, without the embeddings and the sampler."""

from typing import Any

import torch

from opsmith.inference.caches.kv_cache import KvCache

POSITIONS = 192


class OurStep:
    """What TorchStep does: blocks, cache writes, final norm and head, for one more token after a real prefill."""

    def __init__(self, model: Any, sequences: int, positions: int = POSITIONS) -> None:
        stack, config = model.base_model.forward.bind()[1], model.config
        prefix = torch.randn((sequences, positions + 1, config.hidden_size), dtype=model.dtype, device=model.device)
        past = KvCache.allocate(stack.cache_shape(sequences, (None,) * config.num_hidden_layers), positions)
        prompt = prefix[:, :-1].contiguous()
        stack.step(prompt, past, None, torch.empty_like(prompt), None, stack.rotation(prompt, 0))
        self.cache, self.x = past.stores[0].latest(), prefix[:, -1:].contiguous()
        self._stack, self._head, self._kv_cache = stack, model.lm_head, past.extended(1)
        self._hidden, self._rotation = torch.empty_like(self.x), stack.rotation(self.x, positions)

    def __call__(self) -> torch.Tensor:
        self._stack.step(self.x, self._kv_cache, None, self._hidden, None, self._rotation)
        logits: torch.Tensor = self._head(self._hidden)
        return logits
