"""Tokens to text as they come, in time linear in their number."""

from collections.abc import Iterable, Sequence

from opsmith.llm.tokenizer import Tokenizer

# What a decoder makes of the first bytes of a character.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# So many tokens in a row that end no character are not text, and waiting longer would take quadratic time.
_MAX_WAITING = 64
_MAX_CONTEXT = 8


class Detokenizer:
    """A token's text depends on the one before it: SentencePiece drops the space that starts a text.

    So new tokens are decoded behind a few whose text is known, the context. The first context is the prompt's end.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skips_special: bool) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._skipped = tokenizer.special_ids if skips_special else frozenset()
        self._known = len(tokenizer)  # a head may have spare rows
        self._waiting: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        end = self._with_text(prompt[-_MAX_WAITING:])[-_MAX_CONTEXT:]
        for start in reversed(range(len(end))):
            if _INCOMPLETE not in (text := self._decode(end[start:])):
                self._context, self._context_text = end[start:], text
                break

    def add(self, tokens: Iterable[int], is_last: bool) -> str:
        """The whole characters that these tokens complete. After the last, an incomplete one becomes U+FFFD."""
        self._waiting += self._with_text(tokens)
        if not self._waiting:
            return ""
        text = self._decode(self._context + self._waiting)
        if text.endswith(_INCOMPLETE) and not is_last and len(self._waiting) < _MAX_WAITING:
            return ""
        alone = self._decode(self._waiting)
        # SentencePiece spoils a whole run of byte tokens for one bad byte, those of the context too.
        new = text[len(self._context_text) :] if text.startswith(self._context_text) else alone
        self._context, self._context_text, self._waiting = self._waiting, alone, []
        return new

    def _with_text(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token < self._known and token not in self._skipped]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, False))


class StopStrings:
    """Passes text on, but holds back an end that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""

    def add(self, new: str, may_stop: bool, is_last: bool) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string that ended it, if one did."""
        text = self._held + new
        found = [(at, len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0] if may_stop else []
        if found:
            at, length, stop = min(found)
            return text[: at + length if self._keeps_stop else at], stop
        starts = (at for at in range(len(text)) if not is_last and self._may_become_stop(text[at:]))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain], None

    def _may_become_stop(self, end: str) -> bool:
        return any(len(end) < len(stop) and stop.startswith(end) for stop in self._stops)
