"""Our loop for XTTS's wrapper. On a GPU, transformers' loop takes three times as long as the step that it drives."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import generation, generation_options
from opsmith.inference.description import UnsupportedError
from opsmith.inference.generation_options import Options
from opsmith.inference.patching.forward import StackForward
from opsmith.inference.patching.override import Override, has_own_method, override_of
from opsmith.inference.runner import Runner

# By name, since its forward is known to need nothing but the last code, the mask and the cache. A subclass's may.
_WRAPPER = ("TTS.tts.layers.xtts.gpt_inference", "GPT2InferenceModel")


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
            runner = generation.runner_for(wrapper, forward)
            options = generation_options.resolve(wrapper, args, settings)
            if options.mask is not None or not 0 <= options.pad_token < wrapper.embeddings.num_embeddings:
                raise UnsupportedError("its prompts are padded, or its pad token has no embedding")
        except UnsupportedError as reason:
            self.stats.count("generate", "stock", str(reason))
        else:
            self.stats.count("generate", "opsmith")
            with nullcontext() if options.may_change_the_model else forward.checked_once():
                return _generate(wrapper, runner, options)
        return self.stock(*args, **kwargs)


@torch.no_grad()
def _generate(wrapper: Any, runner: Runner, options: Options) -> Tensor:
    prompt = options.prompt.to(runner.stack.device)
    sequences, length = prompt.shape

    def advance(codes: Tensor, total: int, cache: Any) -> tuple[Tensor, Any]:
        # Most versions of the wrapper take the code's position from the mask's length.
        mask = prompt.new_ones((sequences, total))
        output = wrapper(input_ids=codes, past_key_values=cache, attention_mask=mask, use_cache=True, return_dict=True)
        return output.logits[:, -1], output.past_key_values

    return generation.decode(
        runner,
        options,
        prompt,
        options.most_tokens,
        lambda: advance(prompt, length, None),
        lambda step, picked, cache: advance(picked[:, None], length + step + 1, cache),
    )[0]


def accelerate_generate(module: nn.Module) -> None:
    """Does nothing unless `module` is XTTS's wrapper."""
    kind = type(module)
    is_wrapper = (kind.__module__, kind.__name__) == _WRAPPER and hasattr(kind, "generate")
    if is_wrapper and not has_own_method(module, "generate"):
        XttsGenerate.on(module)
