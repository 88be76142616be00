"""Finds the logits processors that the op's sampler can stand in for. The names are generation_plan.hpp's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers

from opsmith.inference.generation_options import token_list

NO_LIMIT = 2**30
_FLOAT32 = torch.finfo(torch.float32)
# The sampler's order. A ban may come anywhere before the first that drops tokens.
_ORDER = ("penalty", "temperature", "min_p", "top_k", "top_p", "last_min_p")
_SETTINGS = {
    "RepetitionPenaltyLogitsProcessor": "penalty",
    "TemperatureLogitsWarper": "temperature",
    "MinPLogitsWarper": "min_p",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
}
# The tokens, and from which length of the ids up to which.
_BANS: dict[str, Any] = {
    "MinLengthLogitsProcessor": lambda own: (own.eos_token_id, 0, own.min_length),
    "MinNewTokensLengthLogitsProcessor": lambda own: (
        own.eos_token_id,
        0,
        own.prompt_length_to_skip + own.min_new_tokens,
    ),
    "SuppressTokensLogitsProcessor": lambda own: (own.suppress_tokens, 0, math.inf),
    "SuppressTokensAtBeginLogitsProcessor": lambda own: (
        own.begin_suppress_tokens,
        own.begin_index,
        own.begin_index + 1,
    ),
}
KNOWN = {kind: name for name in (*_SETTINGS, *_BANS) if (kind := getattr(transformers.generation, name, None))}


class Ban(NamedTuple):
    tokens: list[int]
    first: int
    end: int


@dataclass
class Rules:
    bans: list[Ban] = field(default_factory=list)
    penalty: float = 1
    temperature: float = 1
    min_p: float = 0
    top_k: int = 0
    top_p: float = 1
    min_kept: int = 1
    # Only what comes before this in the sampler's order can still be put in front.
    _first: int = len(_ORDER)

    def prepend(self, processor: Any, length: int, *, keeps_several: bool) -> bool:
        """False if it does not fit. The prompt's ids have `length` columns."""
        name = KNOWN.get(type(processor), "")
        if name in _BANS:
            tokens, *lengths = _BANS[name](processor)
            valid = [token for token in token_list(tokens) if 0 <= token < NO_LIMIT]
            self.bans.append(Ban(valid, *(max(0, min(each - length, NO_LIMIT)) for each in lengths)))
            self._first = min(self._first, _ORDER.index("min_p"))
            return True
        if name not in _SETTINGS or getattr(processor, "filter_value", -math.inf) != -math.inf:
            return False
        setting = _SETTINGS[name]
        value, kept = getattr(processor, setting), getattr(processor, "min_tokens_to_keep", self.min_kept)
        is_last = setting == "min_p" and self._first == len(_ORDER)
        place = _ORDER.index("last_min_p" if is_last else setting)
        is_in_range = setting not in ("penalty", "temperature") or _FLOAT32.tiny <= value <= _FLOAT32.max
        may_keep = kept == self.min_kept or (keeps_several and self._first == len(_ORDER))
        if place >= self._first or not is_in_range or not may_keep:
            return False
        setattr(self, setting, -value if is_last else min(value, NO_LIMIT) if setting == "top_k" else value)
        self._first, self.min_kept = place, kept
        return True


class Split(NamedTuple):
    called: list[Any]  # the first processors, up to the last that the op cannot stand in for
    stages: list[Rules]
    unpenalized: Any  # how many of the prompt's first ids the penalty ignores: one number, or one a row


def split(processors: Sequence[Any], length: int, *, for_beams: bool) -> Split:
    called, stages, unpenalized = list(processors), [Rules()], None
    while called:
        has_penalty = KNOWN.get(type(called[-1])) == "RepetitionPenaltyLogitsProcessor"
        if has_penalty and any(stage.penalty != 1 for stage in stages):
            break
        if not stages[0].prepend(called[-1], length, keeps_several=for_beams):
            earlier = Rules()
            if for_beams or len(stages) > 1 or not earlier.prepend(called[-1], length, keeps_several=False):
                break
            stages.insert(0, earlier)
        if has_penalty:
            unpenalized = getattr(called[-1], "prompt_ignore_length", None)
        called.pop()
    return Split(called, stages, 0 if unpenalized is None else unpenalized)
