"""What `generate` and `chat` return. The names are vLLM's."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    """By the model's own scores, before any penalty, temperature or cut. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` samples. The token that stopped it is in `token_ids`, but not in `text`."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: int | str | None = None  # the stop string or stop token; None for the model's own end token

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0  # of the prompt, found in pages that an earlier request filled
    prompt_logprobs: None = None
    finished: bool = True
