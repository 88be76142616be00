"""`opsmith.load`: an op's functions as Python callables."""

from __future__ import annotations

import os
import sys

from opsmith import _bridge
from opsmith.functions import is_traced, make_function, traceable
from opsmith.loads import Load

TYPE_CHECKING = False
if TYPE_CHECKING:
    from opsmith.functions import Function


def show_progress(line: str) -> None:
    if sys.stderr is not None:
        print(f"opsmith: {line}", file=sys.stderr, flush=True)


class Op:
    """An op, with each of its functions as an attribute.

    A call runs on the device of its tensors and handles, or on the CPU if it has none. The back end for that device is
    loaded at the first such call, so only then does a misspelt name raise AttributeError.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self._source = os.fspath(name_or_folder)
        self._load = Load(_bridge.open_op(os.fsencode(self._source), show_progress))
        # A copy must find the same folder after a chdir, and in another process. pathlib is slow to import.
        if not os.path.isabs(self._source) and os.path.isfile(f"{self._source}/op.json"):  # noqa: PTH113, PTH117
            self._source = _bridge.folder(self._load.capsule)

    def prepare(self, device: str) -> None:
        """Loads the back end for "cpu" or "cuda:N" now, building it if need be."""
        _bridge.prepare(self._load.capsule, str(device))

    def __getattr__(self, name: str) -> Function:
        # copy, pickle and notebooks probe for such names.
        if name.startswith("_"):
            raise AttributeError(name)
        if is_traced():
            return traceable(self._load, name, None)
        function = make_function(self._load, name)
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
