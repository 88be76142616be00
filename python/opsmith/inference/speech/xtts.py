"""XTTS's two loops on the engine's: transformers' `generate`, and its own `sample_stream`."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import generation
from opsmith.inference.description import Ends, UnsupportedError
from opsmith.inference.engine_loop import Loop
from opsmith.inference.generation_options import Prompts, decoding_of
from opsmith.inference.patching import untouched
from opsmith.inference.patching.forward import StackForward
from opsmith.inference.patching.override import Override, override_of
from opsmith.inference.speech import replacing, tortoise

_DIGESTS = ("19fd7fd2bd36e866",)
_KNOWN = "coqui-tts 0.28.0"
_CALLED_BY_THE_STREAM = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def _describe(wrapper: Any, ids: Tensor, embeddings: Tensor | None, mask: Tensor | None) -> tuple[Ends, Prompts]:
    return tortoise.describe(wrapper, wrapper.pos_embedding, wrapper.cached_prefix_emb.shape[1], ids, embeddings, mask)


def _plan_stream(wrapper: Any, ids: Tensor, arguments: dict[str, Any]) -> Callable[[], Iterator[tuple[Tensor, Tensor]]]:
    kind, mixin = type(wrapper), sys.modules["TTS.tts.layers.xtts.stream_generator"].NewGenerationMixin
    if kind.sample_stream is not mixin.sample_stream:
        raise UnsupportedError("sample_stream was replaced")
    replacing.require_known([(mixin, "sample_stream")], _DIGESTS, _KNOWN)
    skipped = [wrapper, *wrapper.lm_head.modules(), wrapper.embeddings, *wrapper.pos_embedding.modules()]
    untouched.require_untouched(skipped, [(kind, name) for name in _CALLED_BY_THE_STREAM])
    decoding = decoding_of(wrapper, ids, arguments | {"beam_scorer": None})
    if decoding.beams or decoding.guidance or "hidden_states" not in decoding.outputs:
        raise UnsupportedError("its stream was given beams or guidance, or no output_hidden_states")
    # It samples whatever the config says.
    decoding = replace(decoding, do_sample=True, outputs=())
    ends, prompts = _describe(wrapper, ids, arguments.get("inputs_embeds"), arguments.get("attention_mask"))
    loop = Loop(replacing.forward_of(wrapper.transformer), ends, prompts, decoding, hidden_states=True)

    @torch.inference_mode()
    def stream() -> Iterator[tuple[Tensor, Tensor]]:
        for step in loop:
            yield step.tokens, wrapper.final_norm(step.hidden)

    return stream


class XttsGenerate(Override):
    method = "generate"
    label = "xtts"

    @staticmethod
    def suits(module: nn.Module) -> bool:
        is_wrapper = replacing.has_class(module, "TTS.tts.layers.xtts.gpt_inference", "GPT2InferenceModel")
        return is_wrapper and hasattr(type(module), "generate") and "sample_stream" not in vars(module)

    def _attributes(self) -> dict[str, object]:
        return super()._attributes() | {"sample_stream": self._sample_stream}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.__self__
        forward = override_of(wrapper.transformer)
        if not self.active or not isinstance(forward, StackForward):
            return self.stock(*args, **kwargs)
        return generation.generate(wrapper, forward, args, kwargs, lambda *prompts: _describe(wrapper, *prompts))

    def _sample_stream(self, input_ids: Tensor, *args: Any, **arguments: Any) -> Any:
        wrapper = self.__self__
        if args:
            return type(wrapper).sample_stream(wrapper, input_ids, *args, **arguments)
        return replacing.run_or_step_aside(
            self,
            lambda: _plan_stream(wrapper, input_ids, arguments),
            lambda: type(wrapper).sample_stream(wrapper, input_ids, **arguments),
        )
