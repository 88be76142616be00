"""How a prompt is to be continued."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from opsmith import _bridge
from opsmith.llm.keywords import check_keywords


# With slots, setting an attribute that nothing would read raises.
@dataclasses.dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's names and defaults. Raises ValueError or TypeError for a value that cannot be used."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    max_tokens: int | None = 16
    logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    spaces_between_special_tokens: bool = True  # either way, tokenizer.json's decoder decides

    # Taken only with the values that ask for nothing.
    presence_penalty: float | None = dataclasses.field(default=None, repr=False)
    frequency_penalty: float | None = dataclasses.field(default=None, repr=False)
    best_of: int | None = dataclasses.field(default=None, repr=False)
    prompt_logprobs: int | None = dataclasses.field(default=None, repr=False)
    truncate_prompt_tokens: int | None = dataclasses.field(default=None, repr=False)
    logit_bias: Any = dataclasses.field(default=None, repr=False)
    bad_words: Any = dataclasses.field(default=None, repr=False)
    allowed_token_ids: Any = dataclasses.field(default=None, repr=False)
    logits_processors: Any = dataclasses.field(default=None, repr=False)
    guided_decoding: Any = dataclasses.field(default=None, repr=False)
    structured_outputs: Any = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_keywords("SamplingParams", {name: getattr(self, name) for name in _UNSUPPORTED})
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        self.stop_token_ids = [] if self.stop_token_ids is None else list(self.stop_token_ids)
        self.ignore_eos = bool(self.ignore_eos)
        if self.seed == -1:
            self.seed = None
        for stop in self.stop:
            if not isinstance(stop, str) or not stop:
                raise ValueError(f"each of stop must be a text that is not empty, but one is {stop!r}")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids")
        _bridge.check_sampling_params(self)

    def clone(self) -> "SamplingParams":
        """A copy, checked anew."""
        return dataclasses.replace(self)


_UNSUPPORTED = [field.name for field in dataclasses.fields(SamplingParams) if not field.repr]
