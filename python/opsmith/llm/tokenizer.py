"""A folder's tokenizer.json and chat template, with the methods of transformers' tokenizers that scripts use most."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opsmith.llm.extra import needed_for
from opsmith.llm.files import read_settings, read_text

# Between two batches Ctrl-C is heard, and the offsets and strings that come with the ids are freed.
_TEXTS_A_BATCH = 256


def as_list(token_ids: Any) -> list[int]:
    return list(token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids)


def _open(file: Path) -> tuple[Any, dict[int, Any]]:
    """The tokenizer and its added tokens, less the truncation and padding that training scripts leave in the file."""
    with needed_for("text"):
        import tokenizers

    source = read_text(file)
    try:
        backend: Any = tokenizers.Tokenizer.from_str(source)
        if hasattr(backend, "compile"):  # from tokenizers 1.0; transformers holds it below that
            backend.truncation = backend.padding = None
            backend = backend.compile()
            return backend, backend.added_tokens
    except Exception as error:  # it raises no narrower type
        raise ValueError(f"{file} is not a tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend, backend.get_added_tokens_decoder()


def _read_template(folder: Path, setting: Any) -> str | dict[str, str] | None:
    """One template, or several by their names."""
    if (file := folder / "chat_template.jinja").is_file():
        return read_text(file)
    if setting is None or isinstance(setting, str):
        return setting
    try:
        return {each["name"]: each["template"] for each in setting}
    except (KeyError, TypeError):
        file = folder / "tokenizer_config.json"
        raise ValueError(f"chat_template in {file} must be a text, or a list of names and templates") from None


class Encoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.backend_tokenizer, added = _open(folder / "tokenizer.json")
        self.special_ids = frozenset(number for number, token in added.items() if token.special)
        self.all_special_ids = sorted(self.special_ids)
        self._length = max([self.backend_tokenizer.get_vocab_size(False), *(number + 1 for number in added)])

        settings = read_settings(folder / "special_tokens_map.json") | read_settings(folder / "tokenizer_config.json")
        self.special_tokens_map = self._special_tokens(settings, read_settings(folder / "config.json"))
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self.chat_template = _read_template(folder, settings.get("chat_template"))

    def _special_tokens(self, settings: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
        """GPT-2's are named only by their ids in config.json."""
        numbers = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token")}
        tokens = {
            name: str(self.backend_tokenizer.id_to_token(number))
            for name, number in numbers.items()
            if number in self.all_special_ids
        }
        for name, token in settings.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
        return tokens

    def _special(self, name: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(name)
        return token, None if token is None else self.backend_tokenizer.token_to_id(token)

    def __len__(self) -> int:
        return self._length

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            return Encoding(input_ids=self.encode(text, add_special_tokens))
        batches = (text[start : start + _TEXTS_A_BATCH] for start in range(0, len(text), _TEXTS_A_BATCH))
        encode = self.backend_tokenizer.encode_batch
        ids = [each.ids for batch in batches for each in encode(list(batch), add_special_tokens=add_special_tokens)]
        return Encoding(input_ids=ids)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        ids = as_list(token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens))

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        convert = self.backend_tokenizer.token_to_id
        return convert(tokens) if isinstance(tokens, str) else list(map(convert, tokens))

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        convert = self.backend_tokenizer.id_to_token
        return list(map(convert, ids)) if isinstance(ids, Iterable) else convert(ids)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """The text or the token ids of a conversation, or a list of those for a list of conversations."""
        from opsmith.llm.chat_template import render

        source = self._template(chat_template, bool(tools))
        named = {"documents": None, **self.special_tokens_map, **variables}
        named |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        texts = [
            render(source, each, named, continue_final_message)
            for each in (conversation if is_batch else [conversation])
        ]
        results = self(texts, add_special_tokens=False).input_ids if tokenize else texts
        return results if is_batch else results[0]

    def _template(self, chosen: str | None, has_tools: bool) -> str:
        named = self.chat_template if isinstance(self.chat_template, dict) else {"default": self.chat_template or ""}
        source = named.get(chosen, chosen) if chosen else (has_tools and named.get("tool_use")) or named.get("default")
        if not source:
            raise ValueError(
                "this model has no chat template\n  fix: give it a plain prompt, or pass a chat_template of your own"
            )
        return source
