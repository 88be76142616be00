"""XTTS's wrapper on the C++ engine. On a GPU, transformers' loop takes three times as long as its step."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import generation
from opsmith.inference.description import UnsupportedError
from opsmith.inference.engine_loop import Ends
from opsmith.inference.families import parts
from opsmith.inference.generation_options import Prompts
from opsmith.inference.patching.forward import StackForward
from opsmith.inference.patching.override import Override, has_own_method, override_of

# By name, since its forward is known to embed, run the blocks and apply the head. A subclass's may do more.
_WRAPPER = ("TTS.tts.layers.xtts.gpt_inference", "GPT2InferenceModel")


class _EmbeddedError(Exception):
    """Carries the embeddings out of the wrapper's `forward`."""


class _BeforeTheBlocks:
    """Stands for the wrapper, and stops its `forward` where the blocks would run."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)

    def transformer(self, inputs_embeds: Tensor, **_: object) -> None:
        raise _EmbeddedError(inputs_embeds)

    def embed(self, codes: Tensor, past: int) -> Tensor:
        """Some versions take a code's position from the mask's length, and some from the cache's."""
        mask = codes.new_ones((len(codes), past + codes.shape[1]))
        cache = SimpleNamespace(get_seq_length=lambda: past) if past else None
        try:
            type(self._wrapper).forward(self, codes, past_key_values=cache, attention_mask=mask, return_dict=True)
        except _EmbeddedError as embedded:
            embeddings: Tensor = embedded.args[0]
            return embeddings
        raise UnsupportedError("its wrapper does not run the blocks")


def _describe(wrapper: Any, ids: Tensor, embeddings: Tensor | None, mask: Tensor | None) -> tuple[Ends, Prompts]:
    head = parts.require_class(wrapper.lm_head, nn.Sequential)
    if embeddings is not None or (mask is not None and not mask.all()) or len(head) != 2:
        raise UnsupportedError("its prompts are padded or embedded, or its head is not a norm and a Linear")
    generation.require_shipped(*head.modules(), wrapper.embeddings, *wrapper.pos_embedding.modules())
    codes, positions = parts.table(wrapper.embeddings), parts.table(wrapper.pos_embedding.emb)
    prompt, length, embedder = ids.to(codes.weight.device), ids.shape[1], _BeforeTheBlocks(wrapper)
    next_position = length - wrapper.cached_prefix_emb.shape[1]
    last = len(positions.weight) - 1 - next_position
    if last < 0 or not torch.equal(
        embedder.embed(prompt[:1, -1:], length + last)[0, 0], codes.weight[prompt[0, -1]] + positions.weight[-1]
    ):
        raise UnsupportedError("its wrapper gives a code another position than XTTS's does")
    if wrapper.transformer.wpe(torch.arange(2, device=prompt.device)[None]).any():
        raise UnsupportedError("its blocks add positions of their own")

    ends = Ends([codes, positions], parts.layer_norm(head[0]), parts.projection(head[1], nn.Linear, transposed=False))
    return ends, Prompts(ids, embedder.embed(prompt, 0), next_position=next_position)


class XttsGenerate(Override):
    method = "generate"
    label = "xtts"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.__self__
        forward = override_of(wrapper.transformer)
        if not self.active or not isinstance(forward, StackForward):
            return self.stock(*args, **kwargs)
        return generation.generate(wrapper, forward, args, kwargs, functools.partial(_describe, wrapper))


def accelerate_generate(module: nn.Module) -> None:
    """Does nothing unless `module` is XTTS's wrapper."""
    kind = type(module)
    is_wrapper = (kind.__module__, kind.__name__) == _WRAPPER and hasattr(kind, "generate")
    if is_wrapper and not has_own_method(module, "generate"):
        XttsGenerate.on(module)
