"""The requests of one call, from their submission to their results."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from opsmith import _bridge
from opsmith.llm.completion import Completion
from opsmith.llm.outputs import RequestOutput
from opsmith.llm.progress import Progress
from opsmith.llm.prompts import Prompt
from opsmith.llm.sampling_params import SamplingParams
from opsmith.llm.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Request:
    request_id: str
    prompt: Prompt
    params: SamplingParams  # as the caller gave them
    engine_params: SamplingParams  # with what the LLM adds
    tokenizer: Tokenizer | None  # if text is wanted


class Call:
    """However it ends, its requests end with it and their pages are freed."""

    def __init__(self, engine: _bridge.EngineCapsule, requests: Sequence[Request], streams: bool) -> None:
        self._submission = _bridge.submit_requests(
            engine,
            tuple((each.prompt.embeddings or each.prompt.token_ids or [], each.engine_params) for each in requests),
        )
        self._completions = [
            [
                Completion(index, each.prompt.token_ids or (), each.params, each.tokenizer, streams)
                for index in range(each.params.n)
            ]
            for each in requests
        ]
        self._results = [
            RequestOutput(each.request_id, each.prompt.text, each.prompt.token_ids, [one.output for one in samples])
            for each, samples in zip(requests, self._completions, strict=True)
        ]
        self._unfinished = sum(map(len, self._completions))
        self._tokens = 0

    def finish(self, progress: Progress) -> list[RequestOutput]:
        total, start = self._unfinished, time.perf_counter()
        try:
            while self._unfinished:
                self._step()
                rate = self._tokens / (time.perf_counter() - start)
                progress.show(total - self._unfinished, total, f"{self._tokens:,} new tokens, {rate:,.0f} a second")
        finally:
            _bridge.abort_submission(self._submission)
            progress.close()
        return self._results

    def stream(self, as_text: bool) -> Generator[Any, None, None]:
        """Of a call with one sample. The first item is None: take it at once, so that closing runs `finally`."""
        token_ids = self._results[0].outputs[0].token_ids
        try:
            yield None
            while self._unfinished:
                seen = len(token_ids)
                pieces = self._step()
                yield from pieces if as_text else token_ids[seen:]
        finally:
            _bridge.abort_submission(self._submission)

    def _step(self) -> list[str]:
        pieces = []
        outputs = _bridge.next_outputs(self._submission)
        self._tokens += len(outputs)
        for prompt, sample, token, finish, logprobs, cached_tokens in outputs:
            completion = self._completions[prompt][sample]
            if completion.output.finish_reason:  # by a stop string, earlier in this list
                continue
            if piece := completion.add(token, finish, logprobs):
                pieces.append(piece)
            if not completion.output.finish_reason:
                continue
            self._unfinished -= 1
            if not finish:
                _bridge.abort_sample(self._submission, prompt, sample)
            if sample == 0:
                self._results[prompt].num_cached_tokens = cached_tokens
        return pieces
