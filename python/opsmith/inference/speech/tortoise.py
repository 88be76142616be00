"""The wrapper that XTTS and IndexTTS took from Tortoise.

It holds a prefix of embeddings, for which the token ids are placeholders, and a table of positions that count from the
first code. Its versions differ in how they count, so its own `forward` is run to see.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from opsmith.inference.description import Ends, UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.generation_options import Prompts
from opsmith.inference.patching import untouched


class _WithoutBlocks:
    """Stands for the wrapper, with blocks and a head that change nothing. So its logits are its embeddings."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._passed: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)

    def transformer(self, inputs_embeds: Any, **_: object) -> Any:
        self._passed.append(inputs_embeds)
        return BaseModelOutputWithPastAndCrossAttentions(inputs_embeds)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self._passed.append(hidden)
        return hidden

    def embed(self, codes: Tensor, past: int) -> Tensor:
        """Some versions take a code's position from the mask's length, and some from the cache's."""
        mask = codes.new_ones((len(codes), past + codes.shape[1]))
        cache = SimpleNamespace(get_seq_length=lambda: past) if past else None
        self._passed.clear()
        forward = type(self._wrapper).forward
        logits: Tensor = forward(self, codes, past_key_values=cache, attention_mask=mask, return_dict=True).logits
        if list(map(id, self._passed)) != [id(logits)] * 2:
            raise UnsupportedError("its wrapper does more than to embed, run the blocks and apply the head")
        return logits


def describe(
    wrapper: Any, learned: Any, uncounted: int, ids: Tensor, embeddings: Tensor | None, mask: Tensor | None
) -> tuple[Ends, Prompts]:
    """`learned` is the module of positions. A new code's position is its index in the sequence, less `uncounted`."""
    head = parts.require_class(wrapper.lm_head, nn.Sequential)
    if embeddings is not None or len(head) != 2:
        raise UnsupportedError("its prompts are embedded, or its head is not a norm and a Linear")
    untouched.require_untouched([*head.modules(), wrapper.embeddings, *learned.modules()])
    codes, positions = parts.table(wrapper.embeddings), parts.table(learned.emb)
    prompt, length, embedder = ids.to(codes.weight.device), ids.shape[1], _WithoutBlocks(wrapper)
    next_position = length - uncounted
    if not 0 <= next_position < len(positions.weight) or not torch.equal(
        embedder.embed(prompt[:1, -1:], length)[0, 0], codes.weight[prompt[0, -1]] + positions.weight[next_position]
    ):
        raise UnsupportedError("its wrapper gives a code another position than expected")
    if wrapper.transformer.wpe(torch.arange(2, device=prompt.device)[None]).any():
        raise UnsupportedError("its blocks add positions of their own")

    ends = Ends([codes, positions], parts.layer_norm(head[0]), parts.projection(head[1]))
    return ends, Prompts(ids, embedder.embed(prompt, 0), mask, next_position)
