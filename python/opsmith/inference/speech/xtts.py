"""XTTS's wrapper on the C++ engine. On a GPU, transformers' loop takes three times as long as its step."""

import ctypes
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import generation
from opsmith.inference.description import Projection, UnsupportedError
from opsmith.inference.engine_loop import Ends, Loop, Prompt
from opsmith.inference.families import parts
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


def _plan(wrapper: Any, forward: StackForward, args: Any, kwargs: dict[str, Any]) -> Loop:
    options = generation.options_for(wrapper, forward, args, kwargs)
    stack = generation.stack_for(wrapper, forward, options)
    head = parts.require_class(wrapper.lm_head, nn.Sequential)
    if options.mask is not None or len(head) != 2:
        raise UnsupportedError("its prompts are padded, or its head is not a norm and a Linear")
    generation.require_shipped(*head.modules(), wrapper.embeddings, *wrapper.pos_embedding.modules())
    prompt = options.prompt.to(stack.device)
    length, embedder = prompt.shape[1], _BeforeTheBlocks(wrapper)

    # The first new code has position 0 of this table, and the prompt's negative positions add nothing.
    codes, positions = parts.table(wrapper.embeddings), parts.table(wrapper.pos_embedding.emb)
    later = nn.Parameter(positions.weight.data[length - wrapper.cached_prefix_emb.shape[1] :], requires_grad=False)
    last = len(later) - 1
    if last < 0 or not torch.equal(
        embedder.embed(prompt[:1, -1:], length + last)[0, 0], codes.weight[prompt[0, -1]] + later[last]
    ):
        raise UnsupportedError("its wrapper gives a code another position than XTTS's does")
    if wrapper.transformer.wpe(torch.arange(2, device=stack.device)[None]).any():
        raise UnsupportedError("its blocks add positions of their own")

    embeddings = embedder.embed(prompt, 0).to("cpu", torch.float32).contiguous()
    prompts = [
        Prompt((), ctypes.string_at(row.data_ptr(), row.nbytes), -length, ids)
        for row, ids in zip(embeddings, prompt.tolist(), strict=True)
    ]
    tables = [codes, Projection(later, None, transposed=False)]
    ends = Ends(tables, parts.layer_norm(head[0]), parts.projection(head[1], nn.Linear, transposed=False))
    return Loop(stack, ends, options, prompts)


class XttsGenerate(Override):
    method = "generate"
    label = "xtts"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.__self__
        forward = override_of(wrapper.transformer)
        if not self.active or not isinstance(forward, StackForward):
            return self.stock(*args, **kwargs)
        # TTS 0.22 passes input_tokens=None, which nothing reads.
        settings = {name: value for name, value in kwargs.items() if name != "input_tokens" or value is not None}
        try:
            with torch.no_grad():
                loop = _plan(wrapper, forward, args, settings)
        except UnsupportedError as reason:
            self.stats.count("generate", "stock", str(reason))
            return self.stock(*args, **kwargs)
        self.stats.count("generate", "opsmith")
        return loop.run(forward.stats)


def accelerate_generate(module: nn.Module) -> None:
    """Does nothing unless `module` is XTTS's wrapper."""
    kind = type(module)
    is_wrapper = (kind.__module__, kind.__name__) == _WRAPPER and hasattr(kind, "generate")
    if is_wrapper and not has_own_method(module, "generate"):
        XttsGenerate.on(module)
