"""One sample of one prompt, from the engine's tokens to text."""

from collections.abc import Sequence

from opsmith.llm.detokenizer import Detokenizer, StopStrings
from opsmith.llm.outputs import CompletionOutput, Logprob
from opsmith.llm.sampling_params import SamplingParams
from opsmith.llm.tokenizer import Tokenizer


class Completion:
    """Text is made token by token only for a stream or for stop strings. Otherwise it is made once, at the end."""

    __slots__ = ("_decoded", "_detokenizer", "_is_eager", "_params", "_pieces", "_stops", "_tokenizer", "output")

    def __init__(
        self, index: int, prompt: Sequence[int], params: SamplingParams, tokenizer: Tokenizer | None, streams: bool
    ) -> None:
        has_logprobs = params.logprobs is not None
        self.output = CompletionOutput(index, "", [], 0.0 if has_logprobs else None, [] if has_logprobs else None)
        self._params = params
        self._tokenizer = tokenizer
        self._detokenizer = None if tokenizer is None else Detokenizer(tokenizer, prompt, params.skip_special_tokens)
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._is_eager = streams or bool(params.stop)
        self._decoded = 0
        self._pieces: list[str] = []

    def add(self, token: int, finish: str | None, logprobs: Sequence[tuple[int, float, int]] | None) -> str:
        """Gives the new text that is certain."""
        output = self.output
        output.token_ids.append(token)
        if logprobs:
            self._add_logprobs(logprobs)
        if finish:
            output.finish_reason = finish
            if finish == "stop" and token in (self._params.stop_token_ids or ()):
                output.stop_reason = token
        elif not self._is_eager:
            return ""
        return self._new_text(self._detokenizer) if self._detokenizer else ""

    def _new_text(self, detokenizer: Detokenizer) -> str:
        output, params = self.output, self._params
        hides_last = output.finish_reason == "stop" and not params.include_stop_str_in_output
        tokens = output.token_ids[self._decoded : -1 if hides_last else None]
        self._decoded = len(output.token_ids)
        is_last = output.finished()
        piece, stop = self._stops.add(detokenizer.add(tokens, is_last), self._decoded > params.min_tokens, is_last)
        self._pieces.append(piece)
        if stop is not None:
            output.finish_reason, output.stop_reason = "stop", stop
        if output.finished():
            output.text = "".join(self._pieces)
        return piece

    def _add_logprobs(self, logprobs: Sequence[tuple[int, float, int]]) -> None:
        output, tokenizer = self.output, self._tokenizer
        assert output.logprobs is not None and output.cumulative_logprob is not None
        output.cumulative_logprob += logprobs[0][1]
        output.logprobs.append(
            {
                token: Logprob(value, rank, None if tokenizer is None else tokenizer.decode([token]))
                for token, value, rank in logprobs
            }
        )
