"""The `generate` of IndexTTS's wrapper, which comes from the package's own copy of transformers' loops."""

from typing import Any

from torch import nn

from opsmith.inference import generation
from opsmith.inference.description import UnsupportedError
from opsmith.inference.patching.override import Override
from opsmith.inference.speech import replacing, tortoise

_DIGESTS = ("b40e96f6462f6a93",)
_KNOWN = "transformers 4.46"


class IndexGenerate(Override):
    method = "generate"
    label = "indextts"

    @staticmethod
    def suits(module: nn.Module) -> bool:
        homes = ("indextts.gpt.model", "indextts.gpt.model_v2")
        return any(replacing.has_class(module, home, "GPT2InferenceModel") for home in homes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.__self__
        if not self.active:
            return self.stock(*args, **kwargs)
        try:
            replacing.require_known([(type(wrapper), name) for name in ("_sample", "_beam_search")], _DIGESTS, _KNOWN)
            forward = replacing.forward_of(wrapper.transformer)
            config = kwargs.get("generation_config") or wrapper.generation_config
            # Without a cache, its codes have other positions.
            if not (wrapper.kv_cache and kwargs.get("use_cache", config.use_cache)) or wrapper.model_parallel:
                raise UnsupportedError("it keeps no cache, or is spread over several devices")
        except (UnsupportedError, AttributeError) as reason:
            replacing.step_aside(self, str(reason))
            return self.stock(*args, **kwargs)

        def describe(*prompts: Any) -> Any:
            # It counts the mask's length, so the first new code has position 2.
            return tortoise.describe(wrapper, wrapper.text_pos_embedding, wrapper.cached_mel_emb.shape[1] - 1, *prompts)

        return generation.generate(wrapper, forward, args, kwargs, describe)
