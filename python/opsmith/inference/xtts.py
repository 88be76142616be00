"""Our loop for XTTS's wrapper. On a GPU, transformers' loop takes three times as long as the step that it drives."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import generation, generation_options
from opsmith.inference.family import UnsupportedError
from opsmith.inference.forward import StackForward
from opsmith.inference.generation_options import Options
from opsmith.inference.override import is_hooked
from opsmith.inference.runner import Runner

# By name, since its forward is known to need nothing but the last code, the mask and the cache. A subclass's may.
_WRAPPER = ("TTS.tts.layers.xtts.gpt_inference", "GPT2InferenceModel")


class _Generate:
    """The wrapper's `generate`. It refers to the wrapper weakly, so that `del model` frees memory at once."""

    def __init__(self, wrapper: nn.Module) -> None:
        self._wrapper = weakref.ref(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._wrapper(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper: Any = self._wrapper()
        if wrapper is None:
            raise ReferenceError("the XTTS model that this generate belongs to has been deleted")
        runner = _runner_for(wrapper)
        # TTS 0.22 passes input_tokens=None, which nothing reads.
        settings = {name: value for name, value in kwargs.items() if name != "input_tokens" or value is not None}
        options = None if runner is None else generation_options.resolve(wrapper, args, settings)
        if runner is None or options is None or not _is_plain(wrapper, options):
            return type(wrapper).generate(wrapper, *args, **kwargs)
        return _generate(wrapper, runner, options)


def _runner_for(wrapper: Any) -> Runner | None:
    forward = wrapper.transformer.forward
    customised = any(name in vars(wrapper) for name in generation.REPLACED_METHODS if name != "generate")
    if customised or is_hooked(wrapper) or not isinstance(forward, StackForward):
        return None
    try:
        return forward.bind()[1]
    except UnsupportedError:
        return None


def _is_plain(wrapper: Any, options: Options) -> bool:
    return options.mask is None and 0 <= options.pad_token < wrapper.embeddings.num_embeddings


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
    if (kind.__module__, kind.__name__) == _WRAPPER and hasattr(kind, "generate"):
        vars(module).setdefault("generate", _Generate(module))
