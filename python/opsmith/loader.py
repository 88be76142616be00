"""`opsmith.load`: an op's functions as Python callables."""

from __future__ import annotations

import os
import sys

from opsmith import _bridge
from opsmith.functions import Functions, is_traced, traceable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from opsmith.functions import Function


def _show_progress(line: str) -> None:
    if sys.stderr is not None:
        print(f"opsmith: {line}", file=sys.stderr, flush=True)


class Op:
    """An op, with each of its functions as an attribute.

    A call runs on the device of its tensors and handles, or on the CPU if it has none. The back end for that device is
    loaded at the first such call, so only then does a misspelt name raise AttributeError.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self._source = os.fspath(name_or_folder)
        self._functions = Functions(_bridge.open_op(os.fsencode(self._source), _show_progress))

    def prepare(self, device: str) -> None:
        """Loads the back end for "cpu" or "cuda:N" now, building it if need be."""
        _bridge.prepare(self._functions.capsule, str(device))

    def __getattr__(self, name: str) -> Function:
        # copy, pickle and notebooks probe for such names.
        if name.startswith("_"):
            raise AttributeError(name)
        if is_traced():
            return traceable(self._functions, name, None)
        function = self._functions.make(name)
        setattr(self, name, function)
        return function

    def __reduce__(self) -> tuple[type[Op], tuple[str]]:
        """Lets whatever holds an op be copied and saved: the copy loads it again."""
        return Op, (self._source,)

    def __repr__(self) -> str:
        return f"opsmith.load({self._source!r})"


def load(name_or_folder: str | os.PathLike[str]) -> Op:
    """Opens a bundled op, the op in a folder, or one that its own wheel has installed.

    Each back end is built at its first use, if no wheel or cache has it.

    Raises BuildError if there is no such op or its manifest is wrong, and ValueError if OPSMITH_CPU is.
    """
    return Op(name_or_folder)
