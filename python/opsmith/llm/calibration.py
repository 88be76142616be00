"""From what users pass as `calibration` to token ids."""

from collections.abc import Callable
from typing import Any, Literal

from opsmith.llm.prompts import PromptReader
from opsmith.llm.tokenizer import Tokenizer

# As in src/engine/samples.hpp.
MAX_SAMPLE_LENGTH = 2048
MAX_TOKENS = 2**20
# Prose has about four characters a token.
MAX_CHARACTERS = 8 * MAX_TOKENS

Samples = list[list[int]] | Literal[False] | None


class _SampleReader(PromptReader):
    def _text(self, text: Any, name: str) -> str:
        if isinstance(text, str) and len(text) > MAX_CHARACTERS:
            raise ValueError(f"a text for calibration must have at most {MAX_CHARACTERS:,} characters")
        return super()._text(text, name)

    def _embeddings(self, rows: Any, name: str) -> bytes:
        raise ValueError(f"calibration takes texts and token ids, but {name} has prompt_embeds")


def require_int4(weights: object) -> None:
    if weights != "int4":
        raise ValueError(f'calibration is for weights="int4", but weights is {weights!r}')


def read_samples(calibration: Any, weights: object, get_tokenizer: Callable[[], Tokenizer]) -> Samples:
    """None lets the model write its own, and False asks for no calibration."""
    if isinstance(calibration, bool | None):
        return False if calibration is False else None
    require_int4(weights)
    return [each.token_ids or [] for each in _SampleReader(get_tokenizer, 0, MAX_TOKENS).read(calibration)]
