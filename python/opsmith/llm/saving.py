"""A folder for a quantized checkpoint, which looks whole only once it is."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opsmith.drafts import draft_folder

WEIGHTS, _CONFIG = "model.safetensors", "config.json"


@dataclass
class Draft:
    folder: Path
    quantization_config: str = ""  # as JSON


def _require_free(folder: Path, names: Sequence[str]) -> None:
    if taken := [name for name in (*names, f"{WEIGHTS}.index.json") if os.path.lexists(folder / name)]:
        raise FileExistsError(f"{folder} already has a {taken[-1]}\n  fix: name another folder, or empty this one")


@contextlib.contextmanager
def new_checkpoint(path: str | os.PathLike[str], config: dict[str, Any], others: Sequence[str]) -> Iterator[Draft]:
    """The caller writes the weights and `others` in the draft. No file is replaced, and config.json comes last."""
    if not os.fspath(path):
        raise ValueError("the name of the folder to save in is empty")
    folder, names = Path(os.path.expanduser(path)), [*others, WEIGHTS, _CONFIG]  # noqa: PTH111 (pathlib refuses "~old")
    _require_free(folder, names)
    is_new = not folder.is_dir()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with draft_folder(folder) as hidden:
            draft = Draft(hidden)
            yield draft
            config = config | {"quantization_config": json.loads(draft.quantization_config)}
            (hidden / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            for name in names:
                with (hidden / name).open("r+b") as file:
                    os.fsync(file.fileno())
            _require_free(folder, names)
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                (hidden / name).rename(folder / name)
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
