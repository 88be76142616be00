"""Counts which path each call took."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

_PARTS = ("blocks", "head", "generate")


class Stats:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, str, str | None]] = Counter()

    def count(self, part: str, path: str, reason: str | None = None, calls: int = 1) -> int:
        """Returns how many such calls there have been. `reason` says why a call was left to the stock code."""
        with self._lock:
            self._counts[part, path, reason] += calls
            return self._counts[part, path, reason]

    def snapshot(self) -> dict[tuple[str, str, str | None], int]:
        with self._lock:
            return +self._counts


def summary(sources: Iterable[Stats]) -> dict[str, Any]:
    paths: dict[str, dict[str, int]] = {part: {} for part in _PARTS}
    reasons: dict[str, dict[str, int]] = {}
    for source in sources:
        for (part, path, reason), calls in source.snapshot().items():
            paths[part][path] = paths[part].get(path, 0) + calls
            if reason is not None:
                of_part = reasons.setdefault(part, {})
                of_part[reason] = of_part.get(reason, 0) + calls
    return {**paths, "fallbacks": reasons}
