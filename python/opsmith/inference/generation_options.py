"""Reads the arguments of `generate` as transformers would, and says whether our loop can serve them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from opsmith.inference import versions
from opsmith.inference.description import UnsupportedError

_DEFAULT_MAX_LENGTH = 20
_HANDLED = frozenset(
    {
        "max_length",
        "max_new_tokens",
        "min_length",
        "min_new_tokens",
        "do_sample",
        "temperature",
        "top_k",
        "top_p",
        "repetition_penalty",
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
        "use_cache",
        "transformers_version",
    }
)


@dataclass(frozen=True)
class Options:
    prompt: Tensor
    mask: Tensor | None  # bool; None if nothing is padded
    streamer: Any
    most_tokens: int
    fewest_tokens: int
    stop_tokens: list[int]
    pad_token: int
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float

    @property
    def longest_input(self) -> int:
        return self.prompt.shape[1] + self.most_tokens - 1


def _unhandled_settings(config: Any) -> list[str]:
    defaults = vars(GenerationConfig()) | getattr(config, "_get_default_generation_params", dict)()

    def is_handled(name: str, value: object) -> bool:
        return (
            name in _HANDLED
            or name.startswith("_")
            or value is None
            or (name == "min_p" and value == 0)
            or (value is False and not defaults.get(name))
            or (isinstance(value, int | float | str | dict) and value == defaults.get(name))
        )

    return [name for name, value in vars(config).items() if not is_handled(name, value)]


def _tokens(value: Any) -> list[int]:
    return [] if value is None else torch.as_tensor(value, device="cpu").long().flatten().tolist()


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def _own_max_length(config: Any, otherwise: int) -> int:
    is_total = versions.OWN_MAX_LENGTH_IS_TOTAL and config.max_length not in (None, _DEFAULT_MAX_LENGTH)
    return int(config.max_length) if is_total else otherwise


def resolve(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Options:
    """Raises UnsupportedError if the model's own `generate` has to run. That also explains most mistakes."""
    kwargs = dict(kwargs)
    prompts = [*args, *(kwargs.pop(name) for name in ("inputs", "input_ids") if name in kwargs)]
    mask, streamer = kwargs.pop("attention_mask", None), kwargs.pop("streamer", None)
    given_config = kwargs.pop("generation_config", None)
    prompt = prompts[0] if len(prompts) == 1 else None
    if type(prompt) is not Tensor or prompt.dim() != 2 or prompt.numel() == 0 or prompt.dtype != torch.int64:
        raise UnsupportedError("its prompt is not a matrix of int64 token ids")
    if mask is not None and not (type(mask) is Tensor and mask.shape == prompt.shape):
        raise UnsupportedError("its attention_mask does not have the prompt's shape")
    # Its code would run between the steps, and might change the model.
    if streamer is not None and not type(streamer).__module__.startswith("transformers."):
        raise UnsupportedError("its streamer is not one of transformers' own")
    config, others = model._prepare_generation_config(given_config, **kwargs)
    if unhandled := [*others, *_unhandled_settings(config)]:
        raise UnsupportedError(f"it was given {', '.join(sorted(unhandled))}")

    # The default length, and two minimum lengths at once, mean different things in different versions.
    length = prompt.shape[1]
    most_tokens = _or(config.max_new_tokens, _or(kwargs.get("max_length"), _own_max_length(config, length)) - length)
    if not isinstance(most_tokens, int) or most_tokens < 1 or (config.min_length and config.min_new_tokens is not None):
        raise UnsupportedError("it was given no maximum length, or two minimum lengths")

    stop_tokens = _tokens(config.eos_token_id)
    pad_tokens = _tokens(config.pad_token_id)
    if mask is None and pad_tokens and pad_tokens[0] not in stop_tokens:
        mask = prompt != pad_tokens[0]
    if mask is not None:
        # transformers adds a mask up to get the positions.
        if (mask != mask.bool()).any():
            raise UnsupportedError("its attention_mask holds other values than 0 and 1")
        mask = None if mask.all() else mask != 0

    sampling = bool(config.do_sample)
    options = Options(
        prompt=prompt,
        mask=mask,
        streamer=streamer,
        most_tokens=most_tokens,
        fewest_tokens=_or(config.min_new_tokens, _or(config.min_length, 0) - length),
        stop_tokens=stop_tokens,
        pad_token=(pad_tokens or stop_tokens or [0])[0],
        do_sample=sampling,
        temperature=_or(config.temperature, 1.0) if sampling else 1.0,
        top_k=_or(config.top_k, 0) if sampling else 0,
        top_p=_or(config.top_p, 1.0) if sampling else 1.0,
        repetition_penalty=_or(config.repetition_penalty, 1.0),
    )
    if not (options.temperature > 0 and options.top_p >= 0 and options.top_k >= 0):
        raise UnsupportedError("a sampling option is out of range")
    return options
