"""opsmith's decode step for a GPT-2, without the embeddings and the sampler."""

from typing import Any

import torch

from opsmith.inference.caches.kv_cache import KvCache

POSITIONS = 192


class OurStep:
    """What TorchStep does: blocks, cache writes, final norm and head, for one more token after a real prefill."""

    def __init__(self, model: Any, sequences: int, positions: int = POSITIONS) -> None:
        runner = model.transformer.forward.bind()[1]
        prefix = torch.randn((sequences, positions + 1, model.config.n_embd), dtype=model.dtype, device=model.device)
        past = KvCache.allocate(runner.cache_shape(sequences, (None,) * model.config.n_layer), positions)
        runner.run(prefix[:, :-1], past, None, None, wants_block_inputs=False)
        self.cache, self.x = past.stores[0].latest(), prefix[:, -1:].contiguous()
        self._stack, self._head, self._kv_cache = runner.stack, model.lm_head, past.extended(1)
        self._hidden = torch.empty_like(self.x)

    def __call__(self) -> torch.Tensor:
        self._stack.step(self.x, self._kv_cache, None, self._hidden, None, None)
        logits: torch.Tensor = self._head(self._hidden)
        return logits
