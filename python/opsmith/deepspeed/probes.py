"""Keeps the compatibility probes of DeepSpeed's own builders from troubling those who do not use their ops."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """By descriptor, which child processes inherit. MSVC's linker writes its errors to standard output."""
    with contextlib.ExitStack() as undo, Path(os.devnull).open("w") as nowhere:
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            if stream is not None:
                stream.flush()
                undo.callback(os.close, saved := os.dup(descriptor))
                undo.callback(os.dup2, saved, descriptor)
                undo.callback(stream.flush)
                os.dup2(nowhere.fileno(), descriptor)
        yield


def tame(builder: Any) -> None:
    """Most versions probe every op during their import."""
    is_compatible = builder.is_compatible

    def probe(*arguments: Any, **options: Any) -> Any:
        try:
            if builder.name != "gds":
                return is_compatible(*arguments, **options)
            # It links test programs to cuFile and libaio.
            with _silenced():
                return is_compatible(False)
        except Exception:
            # As on a machine with a GPU and no nvcc.
            return False

    builder.is_compatible = probe
