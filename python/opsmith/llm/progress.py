"""A bar for work that turns out to be long."""

import sys
import time
from collections.abc import Callable
from typing import Any

from opsmith.llm.extra import needed_for

_QUIET_SECONDS = 1.0


class Progress:
    """`use_tqdm` is a switch, or what makes the bar. A switch shows it only on a terminal or in a notebook."""

    def __init__(self, use_tqdm: bool | Callable[..., Any], **looks: Any) -> None:
        self._looks = looks
        self._make = use_tqdm if callable(use_tqdm) else _make_bar
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._is_wanted = callable(use_tqdm) or (use_tqdm and is_watched)
        self._due = time.monotonic() + (0 if callable(use_tqdm) else _QUIET_SECONDS)
        self._bar: Any = None

    def show(self, done: int, total: int, remark: str = "") -> None:
        if not self._is_wanted or time.monotonic() < self._due:
            return
        if self._bar is None:
            self._bar = self._make(total=total, initial=done, miniters=0, dynamic_ncols=True, **self._looks)
        self._bar.set_postfix_str(remark, refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Stages:
    """A bar for each stage of one piece of work, in turn."""

    def __init__(self, use_tqdm: bool | Callable[..., Any]) -> None:
        self._use_tqdm, self._stage, self._progress = use_tqdm, "", Progress(False)

    def show(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self.close()
            unit = {"Writing samples": " tokens", "Calibrating": " passes"}.get(stage, "B")
            self._stage, self._progress = stage, Progress(self._use_tqdm, desc=stage, unit=unit, unit_scale=True)
        self._progress.show(done, total)

    def close(self) -> None:
        self._progress.close()
        self._stage = ""


def _make_bar(**looks: Any) -> Any:
    with needed_for("showing progress"):
        from tqdm.auto import tqdm
    return tqdm(**looks)
