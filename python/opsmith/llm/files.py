"""A model's folder, from a path or a name on the Hugging Face Hub."""

import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opsmith.llm.extra import needed_for

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8: {error}\n  fix: save it as UTF-8") from None


def read_settings(file: Path) -> dict[str, Any]:
    """The JSON object in a file that a model may lack."""
    if not file.is_file():
        return {}
    try:
        settings = json.loads(read_text(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return settings


def _weight_files(folder: Path) -> list[str]:
    """Only these: many repositories hold the same weights twice."""
    shards = read_settings(folder / _INDEX).get("weight_map")
    return sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else [_WEIGHTS]


@dataclass(frozen=True)
class Hub:
    revision: str | None = None
    cache: str | os.PathLike[str] | None = None
    token: str | bool | None = None

    def find(self, name: str | os.PathLike[str], *, weights: bool, tokenizer: bool) -> Path:
        """A folder on this machine. What the cache holds is used as it is, with no request to the Hub."""
        folder = Path(name).expanduser()
        if name and folder.is_dir():
            return folder
        if not isinstance(name, str) or folder.exists() or folder.anchor or name[:1] in "." or name.count("/") > 1:
            raise FileNotFoundError(
                f"{os.fspath(name)!r} is not a folder\n  fix: name a folder with a config.json, or a model on the Hub"
            )
        cached = self._snapshot(name)
        needed = ["tokenizer.json"] * tokenizer + ["config.json", *_weight_files(cached)] * weights
        if all((cached / file).is_file() for file in needed):
            return cached
        # The weights come last, so that they stand for a complete download.
        folder = self._download(name, self.revision, _SMALL_FILES)
        return self._download(name, folder.name, _weight_files(folder)) if weights else folder

    def _snapshot(self, name: str) -> Path:
        """By the cache's documented layout. huggingface_hub's own look-up takes a third of a second to import."""
        with needed_for(f"{name!r} is not a folder, and a model from the Hub"):
            from huggingface_hub.constants import HF_HUB_CACHE
        repository = Path(self.cache or HF_HUB_CACHE, "--".join(["models", *name.split("/")])).expanduser()
        revision = self.revision or "main"
        reference = repository / "refs" / revision
        return repository / "snapshots" / (read_text(reference).strip() if reference.is_file() else revision)

    def _download(self, name: str, revision: str | None, files: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        cache = os.fspath(self.cache) if self.cache else None
        patterns = list(map(glob.escape, files))
        try:
            return Path(
                snapshot_download(name, revision=revision, cache_dir=cache, token=self.token, allow_patterns=patterns)
            )
        except (OSError, ValueError) as error:
            raise OSError(f"{name!r} is not a folder, and cannot be fetched from the Hub: {error}") from error
