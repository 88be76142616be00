"""What `opsmith report` says of the ops, for DeepSpeed's own report."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

from opsmith.__main__ import program_path


class Status(NamedTuple):
    status: str
    reason: str
    fix: str | None


@functools.cache
def _report() -> dict[tuple[str, str], Status] | str:
    """Each op's row for each back end, or why there is no report."""
    command = [str(program_path()), "report", "--json", "--python", sys.executable]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        return str(error)
    if done.returncode:
        return done.stderr.decode(errors="replace").strip()
    rows = json.loads(done.stdout)["ops"]
    return {(row["name"], row["backend"]): Status(row["status"], row["reason"], row["fix"]) for row in rows}


def status_of(op: str, backend: str) -> Status:
    report = _report()
    if isinstance(report, str):
        return Status("unavailable", f"opsmith report failed: {report}", None)
    return report[op, backend]


class LazyBool:
    """An entry for DeepSpeed's tables of ops. The report takes a child process, so it waits until one is read."""

    def __init__(self, ask: Callable[[], bool]) -> None:
        self._ask = ask

    def __bool__(self) -> bool:
        return self._ask()

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __repr__(self) -> str:
        return repr(bool(self))
