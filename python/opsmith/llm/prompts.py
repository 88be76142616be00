"""From what users pass as prompts to token ids and embeddings."""

import array
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opsmith.llm.tokenizer import Tokenizer, as_list

# A longer text is refused before the minutes that tokenizing it could take. Prose has about 4.
MAX_CHARACTERS_A_TOKEN = 64
_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds")


@dataclass(slots=True)
class Prompt:
    text: str | None = None
    token_ids: list[int] | None = None
    embeddings: bytes | None = None  # float32 [length, width]


@dataclass(frozen=True)
class PromptReader:
    get_tokenizer: Callable[[], Tokenizer]
    width: int
    max_length: int

    def read(self, prompts: Any, add_special_tokens: bool = True) -> list[Prompt]:
        """One prompt, or any number."""
        is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
        given = [prompts] if is_one else list(prompts)
        if given and isinstance(given[0], int):
            given = [given]
        results = [self._read_one(prompt, f"prompt {index}") for index, prompt in enumerate(given)]
        if untokenized := [each for each in results if each.token_ids is None and each.embeddings is None]:
            encoded = self.get_tokenizer()([each.text or "" for each in untokenized], add_special_tokens)
            for prompt, token_ids in zip(untokenized, encoded.input_ids, strict=True):
                prompt.token_ids = token_ids
        return results

    def _read_one(self, prompt: Any, name: str) -> Prompt:
        if isinstance(prompt, str | list):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if not isinstance(prompt, Mapping):
            raise TypeError(f"{name} must be a text, or a dict with one of {_KEYS}, but is a {type(prompt).__name__}")
        given = {key for key, value in prompt.items() if value is not None}
        if not given or given - set(_KEYS) or given >= set(_KEYS[1:]):
            raise ValueError(f"{name} must have one of the keys {_KEYS}, but has {tuple(prompt)}")
        text, token_ids, embeddings = map(prompt.get, _KEYS)
        if embeddings is not None:
            return Prompt(text, embeddings=self._embeddings(embeddings, name))
        if token_ids is not None:
            return Prompt(text, as_list(token_ids))
        return Prompt(self._text(text, name))

    def _text(self, text: Any, name: str) -> str:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a text, but is a {type(text).__name__}")
        if len(text) > MAX_CHARACTERS_A_TOKEN * self.max_length:
            raise ValueError(f"{name} has {len(text):,} characters, but the model takes {self.max_length:,} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: {error}") from None
        return text

    def _embeddings(self, rows: Any, name: str) -> bytes:
        if hasattr(rows, "detach"):  # torch's, of any type and on any device
            rows = rows.detach().float().cpu()
        elif hasattr(rows, "__cuda_array_interface__") and hasattr(rows, "get"):  # CuPy's
            rows = rows.get()
        shape = tuple(rows.shape) if hasattr(rows, "shape") else (len(rows), *{len(row) for row in rows})
        if shape[-1:] != (self.width,) or shape[:-2] not in ((), (1,)) or len(shape) < 2:
            raise ValueError(f"the prompt_embeds of {name} must be [length, {self.width}], but are {list(shape)}")
        if numpy := sys.modules.get("numpy"):
            return bytes(numpy.asarray(rows, "float32").tobytes())
        lists: Any = as_list(rows[0] if len(shape) == 3 else rows)
        return array.array("f", itertools.chain.from_iterable(lists)).tobytes()
